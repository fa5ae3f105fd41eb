#!/bin/sh
# Runs a Python command as two ranks on each of two hosts, which share only a cable. Start it under `unshare -rnm`.
set -e
if [ "$1" != --second ]; then
    unshare -nm sh "$0" --second "$@" &
    until [ "$(readlink /proc/$!/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
    ip link add cable type veth peer name cable netns $!
    host=0
else
    shift
    until ip link show cable >/dev/null 2>&1; do sleep 0.1; done
    host=1
fi
mount -t tmpfs tmpfs /dev/shm
ip address add 192.0.2.$((1 + host))/24 dev cable
ip link set lo up
ip link set cable up
export GLOO_SOCKET_IFNAME=cable MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 WORLD_SIZE=4 OMP_NUM_THREADS=1
others=$!
RANK=$((2 * host)) "$@" &
RANK=$((2 * host + 1)) "$@"
for each in $! $others; do wait "$each"; done
