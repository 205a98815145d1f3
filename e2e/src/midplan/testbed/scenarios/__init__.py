"""Incidents other than a killed runner, each shown failing and then cured."""
