# SPDX-License-Identifier: GPL-2.0
#
# Usage: jq --raw-output --slurpfile saved SAVED.json -f fields.jq REPORT.json
#
# Print each field of the saved report that the other report lacks, or has with another type.

# Each field's path and type. Paths have no indexes, so that lists may differ in length and order.
# Findings go by their kind instead, so that one kind cannot stand in for another.
def fields($path):
	{path: $path, type: type},
	if type == "object" then
		to_entries[] | .key as $key | .value | fields("\($path).\($key)")
	elif type == "array" then
		.[] | fields($path + (if $path == ".findings" then "[\(.kind)]" else "[]" end))
	else
		empty
	end;

# null says that a value was not measured, and so tells nothing of its type.
def types_by_path:
	[fields("")] | group_by(.path) |
	map({key: .[0].path, value: (map(.type) | unique - ["null"])}) | from_entries;

types_by_path as $now |
$saved[0] | types_by_path | to_entries[] | .key as $path | .value as $types |
if $now[$path] == null and ($path | endswith(".finds_one_leak_in")) then
	# Version 1 leaves out what was not measured. 0.2.2 gave this bound even in runs that could
	# not keep it; ledger/edge-cases.sh requires it of one that can.
	empty
elif $now[$path] == null then
	# A list of strings or numbers, such as the notes, loses no field by being empty.
	select(($path | endswith("[]") | not) or $types == ["object"]) | "\($path) is missing"
else
	select($types != [] and $now[$path] != $types) |
	"\($path) was \($types | join(" or ")), and is \($now[$path] | join(" or ") | sub("^$"; "null"))"
end
