#!/usr/bin/env bash
# Unpacks Debian 13's Go and grpc-go into the folder $1, from this machine's own Debian mirror.
# It needs no root and installs nothing. Debian 12's grpc-go is too old to have grpc.NewClient.
set -euo pipefail
scratch=$(mktemp -d "$1.XXXXXX")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir -p lists/partial

mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >trixie.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/trixie.list" -o Dir::Etc::SourceParts=-
  -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
"${apt[@]}" download golang-1.24-{go,src} golang-google-{grpc,genproto,protobuf}-dev \
  golang-golang-x-{net,sys,text}-dev golang-github-golang-protobuf-1-5-dev

for package in *.deb; do
  dpkg-deb -x "$package" unpacked
done
mv -T unpacked "$1"
