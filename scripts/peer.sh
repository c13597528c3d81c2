# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154,SC2034
#
# A second guest, joined to the first by a Unix socket. Part of scripts/vm.

# Add to $qemu the link and the shared directory of guest number $guest.
plug_link()
{
	local socket="stream,id=link,addr.type=unix,addr.path=$pair/link"

	if ((guest == 1)); then
		qemu+=(-netdev "$socket,server=on")
	else
		qemu+=(-netdev "$socket,server=off,reconnect-ms=200"
		       -chardev "file,id=monitor,path=/dev/null,input-path=$pair/monitor" -mon monitor)
	fi
	qemu+=(-device "virtio-net-pci,netdev=link,mac=02:00:00:00:00:0$guest,romfile=")
	share shared "$pair/shared"
}

# Turn what guest/peer asks for into commands for the second guest's QEMU.
#
# A frozen host's frames are dropped by the switch. Here they would queue up in
# the socket and stall the sender instead, so the link goes down too.
obey()
{
	local request

	while read -r request; do
		case $request in
		freeze)	printf '%s\n' 'set_link link off' stop ;;
		thaw)	printf '%s\n' 'set_link link on' cont ;;
		unplug)	echo 'set_link link off' ;;
		plug)	echo 'set_link link on' ;;
		esac
	done
}

# The life of the second guest, in a subshell. Its output goes to standard error.
be_peer()
{
	guest=2 command=$peer_command interactive=false run=$pair/run
	mkdir -p "$run/vm"
	cp "$pair/../initramfs" "$run"
	cp -a "$vm/." "$run/vm"
	vm=$run/vm
	write_settings

	trap 'stop_machine; ! has_crashed || give_up $crashed "the peer crashed"' EXIT
	trap 'exit 0' TERM
	exec 3<>"$pair/monitor"
	boot
	tail -n +1 -f -s 0.02 --pid="$qemu_pid" "$pair/shared/.requests" | obey >&3 &
	run_command
}

start_peer()
{
	pair=$run/pair
	mkdir -p "$pair/shared"
	touch "$pair/shared/.requests"
	mkfifo "$pair/monitor"
	be_peer </dev/null > >(sed -u 's/^/peer: /' >&2) 2>&1 &
	peer_pid=$!
}

# End the second guest, and fail if its kernel crashed.
stop_peer()
{
	local status=0

	[[ ${peer_pid-} ]] || return 0
	kill "$peer_pid" 2>/dev/null || true
	wait "$peer_pid" || status=$?
	unset peer_pid
	((status != crashed))
}
