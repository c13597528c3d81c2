# SPDX-License-Identifier: GPL-2.0
#
# Usage: awk -f strict.awk FILTER
#
# Print a jq filter that means the same, but raises an error where jq would let a test pass
# on nothing:
#
# - on a key that is missing, unless its path is followed by "?" or "//";
# - on "<", "<=", ">" or ">=" between values of two types, such as null and a number;
# - on "all" of no items.
#
# jq cannot overload ".key", so each "TERM.key" is rewritten as "(TERM | member("key"))".

function begin_term()
{
	term_in_output[depth] = length(output)
	term_in_filter[depth] = position
}

BEGIN {
	filter = ARGV[1]
	depth = 0
	for (position = 1; position <= length(filter); position += length(token)) {
		rest = substr(filter, position)
		# A string, a name or number, a key, a mark of an optional path, or one character.
		if (match(rest, /^"([^"\\]|\\.)*"/) || match(rest, /^[$.]?[A-Za-z0-9_]+/) ||
		    match(rest, /^[ \t\n]*(\?|\/\/)/))
			token = substr(rest, 1, RLENGTH)
		else
			token = substr(rest, 1, 1)

		if (!in_term && token ~ /^["$.A-Za-z0-9_[({]/)
			begin_term()
		before = substr(output, 1, term_in_output[depth])
		term = substr(output, term_in_output[depth] + 1)

		if (token ~ /^\.[A-Za-z_]/) {
			member = "member(\"" substr(token, 2) "\")"
			output = in_term ? before "(" term " | " member ")" : output member
		} else if (token ~ /^[ \t\n]*(\?|\/\/)$/) {
			start = term_in_filter[depth]
			output = before substr(filter, start, position - start) token
		} else {
			output = output token
		}

		if (token ~ /^[[({]/)
			depth++
		else if (token ~ /^[])}]/)
			depth--
		in_term = token ~ /^[])}"$.A-Za-z0-9_]/ || token == "?"
	}

	print "def member($key): if type == \"object\" and has($key) then .[$key]"
	print "	else error(\"no key \\($key) in \\(tojson[:200])\") end;"
	print "def all(items; condition): [items | condition] |"
	print "	if . == [] then error(\"all of no items\") else map(select(not)) == [] end;"
	print "def all(condition): all(.[]; condition);"
	print "def all: all(.);"
	print "def alike(a; b): [a, b] | if map(type) | unique | length == 1 then ."
	print "	else error(\"cannot order \\(tojson[:200])\") end;"
	# jq compiles its operators to calls of these functions.
	print "def _less($a; $b): alike($a; $b) | .[0] != max;"
	print "def _lesseq($a; $b): alike($a; $b) | .[0] == min;"
	print "def _greater($a; $b): alike($a; $b) | .[0] != min;"
	print "def _greatereq($a; $b): alike($a; $b) | .[0] == max;"
	print output
}
