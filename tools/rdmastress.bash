# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Completion of rdmastress(8) for bash.
#
# The module is not asked for its commands and keys: the answer would replace its latest report.

# _rdmastress_keys COMMAND
_rdmastress_keys()
{
	local sizes='cqe send_wr recv_wr send_sge recv_sge inline'
	local connection='addr tcp_port tos retry ack_timeout'
	local path='gid pkey rdma_cm'
	local client="force peer peer_port passes burst mtu $connection $path"

	case $1 in
	cycle)		echo "obj count rounds order threads type state pages inject site call force $sizes $connection" ;;
	check)		echo only skip trial steps sequences duration coverage inject site call force addr tcp_port gid pkey ;;
	limits)		echo "obj count type rdma_ctxs pages mrs mr_type srq resize force $sizes" ;;
	pingpong)	echo "qps rounds size cqs mode split srq $client" ;;
	bw)		echo "op size iters duration qps tx_depth rx_depth cqe inline bidir verify min_bw $client" ;;
	serve)		echo addr tcp_port allow clients force gid pkey ;;
	overrun)	echo "side cqe rounds force $connection $path" ;;
	status)		;;
	watch)		echo cq ;;
	track)		echo module interval rounds until coverage inject site call pid force ;;
	mark)		echo failed; return ;;
	*)		return ;;
	esac
	echo dev port account timeout settle mem seed
}

_rdmastress()
{
	local commands='cycle check limits pingpong bw serve overrun status watch track mark devices
		help version stop show'
	local options='--json --junit --baseline --debug-file --ignore-failure --verbose --help --version'
	local line=${COMP_LINE:0:COMP_POINT} words word command='' previous='' current devices

	# Bash splits its own list of words at each "=".
	read -ra words <<<"${line% *}"
	current=${line##* }
	for word in "${words[@]:1}"; do
		# What follows is a program, whose arguments are taken to be files.
		[[ $command/$word != track/-- ]] || command=program
		case $previous/$word in
		--junit/* | --baseline/* | --debug-file/* | */-*) ;;
		*) command=${command:-$word} ;;
		esac
		previous=$word
	done

	devices=$(command ls /sys/class/infiniband 2>/dev/null)
	case $command/$previous/$current in
	program/--/*)
		compopt -o filenames 2>/dev/null
		mapfile -t COMPREPLY < <(compgen -c -- "$current") ;;
	program/* | */--junit/* | */--baseline/* | */--debug-file/* | show/show/*)
		compopt -o filenames 2>/dev/null
		mapfile -t COMPREPLY < <(compgen -f -- "$current") ;;
	*/--dev/* | */dev=*)
		# With -W, a device's name would be expanded as if it had been typed.
		COMPREPLY=()
		while read -r word; do
			[[ $word != "${current#dev=}"* ]] || COMPREPLY+=("$(printf %q "$word")")
		done <<<"${devices:+$devices$'\n'}all" ;;
	*/*/-*)
		mapfile -t COMPREPLY < <(compgen -W "$options" -- "$current") ;;
	/* | help/help/*)
		mapfile -t COMPREPLY < <(compgen -W "$commands" -- "$current") ;;
	*)
		compopt -o nospace 2>/dev/null
		mapfile -t COMPREPLY < <(compgen -S = -W "$(_rdmastress_keys "$command")" -- "$current") ;;
	esac
}

complete -F _rdmastress rdmastress
