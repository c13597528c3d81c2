# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
#
# Measures the module's own memory from outside. No other Rust code runs in the
# test machine, so all that Rust allocates is ours.

tracing=/sys/kernel/tracing

# trace_rust_memory KIB: trace Rust's calls of kmalloc, and all frees, until so much is full.
trace_rust_memory()
{
	awk '$3 ~ /^rust_helper_k.*realloc|^kvrealloc_node|kernel5alloc9allocator.*(Kmalloc|KVmalloc|ReallocFunc)/ &&
	     $2 ~ /^[tT]$/ && $3 !~ /^__pfx/ { printf "%scall_site.function == %s", n++ ? " || " : "", $3 }
	     END { print "" }' /proc/kallsyms >$tracing/events/kmem/kmalloc/filter
	echo 'ptr > 16' >$tracing/events/kmem/kfree/filter
	echo 0 | tee $tracing/options/{hash-ptr,overwrite} >/dev/null
	echo "$1" >$tracing/buffer_size_kb
	: >$tracing/trace
	echo 1 | tee $tracing/events/kmem/{kmalloc,kfree}/enable >/dev/null
}

# Print the bytes that Rust holds: what the trace has no free for, and its vmalloc areas.
rust_bytes()
{
	awk 'FILENAME ~ /vmallocinfo/ { if ($3 ~ /rust|^kvrealloc|allocator/) bytes += $2; next }
	     { for (i = 1; i <= NF; i++) if (split($i, pair, "=") == 2) field[pair[1]] = pair[2] }
	     / kmalloc: / && field["ptr"] !~ /^0*$/ { live[field["ptr"]] = field["bytes_alloc"] }
	     / kfree: / { delete live[field["ptr"]] }
	     END { for (ptr in live) bytes += live[ptr]; print bytes + 0 }' $tracing/trace /proc/vmallocinfo
}

end_trace()
{
	echo 0 >$tracing/events/kmem/enable
}
