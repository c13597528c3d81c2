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

# Start the firmware model, and plug its adapter in.
start_model()
{
	local socket=$run/hca.socket identity=

	"$model" --model "$adapter" --link "$link" --socket "$socket" >&2 </dev/null &
	model_pid=$!
	until [[ -S $socket ]]; do
		kill -0 "$model_pid" 2>/dev/null || die "the $adapter model did not start"
		sleep 0.02
	done
	# This is 0x1018, the device ID of a ConnectX-5's virtual function.
	[[ $adapter/${RDMASTRESS_VF-} != mlx5/1 ]] || identity='"x-pci-device-id":4120,'
	qemu+=(-device '{"driver":"vfio-user-pci",'"$identity"'"socket":{"type":"unix","path":"'"$socket"'"}}')
}

# start_machine ACCELERATOR: start QEMU in the background. It enters the
# uncompressed kernel directly, which is quicker than the way through vmlinuz.
start_machine()
{
	local options="console=ttyS0 loglevel=5 panic=-1 mitigations=off no_timer_check tsc=reliable"
	! $iommu || options+=" intel_iommu=on iommu.strict=1"
	local qemu=(qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot
		    -machine "q35,memory-backend=ram,sata=off,smbus=off" -smp 2
		    -object "memory-backend-memfd,id=ram,size=$memory,share=on"
		    -kernel "$image" -initrd "$run/initramfs"
		    -append "$options $append ${RDMASTRESS_APPEND-}" -serial "file:$run/console")

	case $1 in
	kvm) qemu+=(-accel kvm -cpu host) ;;
	# Without RDRAND, the first getrandom() waits over a second for entropy.
	tcg) qemu+=(-accel "tcg,thread=multi" -cpu "qemu64,rdrand=on") ;;
	esac

	# It has to precede the other devices. Only in caching mode does QEMU learn of each mapping.
	! $iommu || qemu+=(-device "intel-iommu,caching-mode=on,intremap=off")
	share vm "$vm"
	share cache "$cache" readonly=on
	share checkout "$checkout"
	[[ -z $objtree ]] || share objtree "$objtree" readonly=on
	[[ $srctree == "$objtree" ]] || share srctree "$srctree" readonly=on
	if $interactive; then
		qemu+=(-chardev "stdio,id=shell,signal=off" -serial chardev:shell)
	fi
	[[ -z $model ]] || start_model
	((guest == 0)) || plug_link

	# timeout sets no limit here, but follows an ignored SIGTERM with SIGKILL.
	# Without the redirection, a background job would read /dev/null.
	timeout --foreground --kill-after=5 0 "${qemu[@]}" <&0 2>"$run/qemu.log" &
	qemu_pid=$!
}

stop_machine()
{
	local pid

	for pid in ${qemu_pid-} ${model_pid-}; do
		kill "$pid" 2>/dev/null || true
		wait "$pid" || true
	done
	unset qemu_pid model_pid
	rm -f "$run/hca.socket"
}
