"""Settings are read from MIDPLAN_* variables, and a command-line flag overrides its variable."""

import os
from typing import Any, Self

from pydantic import ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from midplan.base.errors import UsageError
from midplan.base.variables import PREFIX, refuse_unknown


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Reads the settings, or raises UsageError.

        A flag whose value is None counts as not given.
        """
        refuse_unknown(os.environ)
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            return cls(**given)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            where = f"--{name.replace('_', '-')}" if name in given else PREFIX + name.upper()
            problem = first["msg"].removeprefix("Value error, ")
            raise UsageError(f"{where}={str(first['input'])[:80]}: {problem}") from None
