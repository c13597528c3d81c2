# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2016,SC2154
#
# For programs that use lib.sh to watch other consumers.

# begin_watch [KEY=VALUE]: start a watch, and wait for its hooks.
begin_watch()
{
	launch_observer "watch ${1-timeout=300}"
	await 60 logged 'watch on .*: watching'
}

stop_watch()
{
	send pass stop
	says 'the watch has ended'
	observer_ends EINTR
}

# start_consumer: start consumer.py as process $consumer, which ends with the test.
start_consumer()
{
	needs_test_machine
	coproc CONSUMER { exec "$selftests/common/consumer.py" "$dev" 4>&-; }
	consumer=$CONSUMER_PID
	trap end_consumer EXIT
}

end_consumer()
{
	kill "$consumer" 2>/dev/null || true
	wait "$consumer" || true
}

# answers EXPECTED COMMAND: require that the consumer answers "ok", or that errno. What follows
# that word is left in $answer.
answers()
{
	local result

	echo "$2" >&"${CONSUMER[1]}"
	# shellcheck disable=SC2034
	read -r -t 200 result answer <&"${CONSUMER[0]}"
	[[ $result == "$1" ]] || fail "'$2' gave $result, expected $1"
}

# consume COMMAND...: require that the consumer can do each.
consume()
{
	local command

	for command; do
		answers ok "$command"
	done
}
