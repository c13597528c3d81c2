# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
#
# The hardware of the test machine. Part of scripts/vm.

# /dev/kvm can exist where the CPU cannot back it, and QEMU then hangs.
kvm_works()
{
	[[ ${RDMASTRESS_KVM-} != 0 && -r /dev/kvm && -w /dev/kvm ]] &&
		grep -qwE 'vmx|svm' /proc/cpuinfo
}

# share TAG PATH [OPTION]: offer a directory to the guest.
share()
{
	qemu+=(-virtfs "local,mount_tag=$1,path=${2//,/,,},security_model=none,multidevs=remap${3:+,$3}")
}

# start_model: start the firmware model, and plug its adapter in.
start_model()
{
	local socket=$run/hca.socket

	"$model" --model "$adapter" --socket "$socket" >&2 </dev/null &
	model_pid=$!
	until [[ -S $socket ]]; do
		kill -0 "$model_pid" 2>/dev/null || die "the $adapter model did not start"
		sleep 0.02
	done
	qemu+=(-device '{"driver":"vfio-user-pci","socket":{"type":"unix","path":"'"$socket"'"}}')
}

# start_machine ACCELERATOR: start QEMU in the background.
start_machine()
{
	local input=/dev/null
	local options="console=ttyS0 loglevel=5 panic=-1 mitigations=off no_timer_check tsc=reliable"
	local qemu=(qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot
		    -machine "q35,memory-backend=ram,sata=off,smbus=off" -smp 2
		    -object "memory-backend-memfd,id=ram,size=$memory,share=on"
		    -kernel "$kernel/${RDMASTRESS_IMG:-vmlinuz}" -initrd "$run/initramfs"
		    -append "$options ${RDMASTRESS_APPEND-}" -serial "file:$run/console")

	case $1 in
	kvm) qemu+=(-accel kvm -cpu host) ;;
	tcg) qemu+=(-accel "tcg,thread=multi" -cpu "${RDMASTRESS_CPU:-qemu64}") ;;
	esac

	share vm "$vm"
	share cache "$cache" readonly=on
	share checkout "$checkout"
	if $interactive; then
		qemu+=(-chardev "stdio,id=shell,signal=off" -serial chardev:shell)
		input=/dev/stdin
	fi
	[[ -z $model ]] || start_model

	"${qemu[@]}" <"$input" 2>"$run/qemu.log" &
	qemu_pid=$!
}

stop_machine()
{
	kill "$qemu_pid" ${model_pid:+"$model_pid"} 2>/dev/null || true
	wait "$qemu_pid" ${model_pid:+"$model_pid"} 2>/dev/null || true
	rm -f "$run/hca.socket"
}
