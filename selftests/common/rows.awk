# SPDX-License-Identifier: GPL-2.0
#
# Usage: awk -f rows.awk PROGRAM...
#
# Read the "# row:" lines of the programs, which Documentation/contributing.rst describes.
# Print each row's tier, minutes, name and shell command, with tabs between them.

function reject(reason)
{
	print where ": " reason >"/dev/stderr"
	rejected = 1
	exit 1
}

# Record a need of the row's machine. The programs of one row must not disagree on it.
function need(key, value)
{
	if ((name, key) in needs && needs[name, key] != value)
		reject("row " name " already has " key "=" needs[name, key])
	needs[name, key] = value
}

function read_option(word,    key, value)
{
	if (word !~ /^[A-Za-z_]+=./)
		reject("'" word "' is not KEY=VALUE; arguments go after --")
	key = substr(word, 1, index(word, "=") - 1)
	value = substr(word, length(key) + 2)

	if (key ~ /^RDMASTRESS_/) {
		variables = variables word " "
	} else if (key == "tests") {
		gsub(/,/, " ", value)
		variables = variables "RDMASTRESS_TESTS='" value "' "
	} else if (word ~ /^step=[1-9][0-9]*$/) {
		step = value + 0
	} else if (word ~ /^minutes=[0-9]+$/) {
		minutes[name] += value
	} else if (needs[name, "machine"] ~ /^(host|build-env)$/) {
		reject("'" word "' is no option of a row without a guest")
	} else if (key == "patch") {
		patches = patches " " value
	} else if (word ~ /^((kernel|memory|timeout|peer|append)=.*|link=(ib|roce|down)|(vf|iommu)=1|load=no|expect=(crash|warnings))$/) {
		need(key, value)
	} else {
		reject("unknown option '" word "'")
	}
}

function read_row(line,    words, count, i, arguments)
{
	if (match(line, / -- /)) {
		arguments = substr(line, RSTART + 3)
		line = substr(line, 1, RSTART)
	}
	count = split(line, words)
	if (count < 3 || words[1] !~ /^(quick|full|debug|bench)$/ || words[2] !~ /^[a-z0-9-]+$/)
		reject("a row begins with quick, full, debug or bench, a name and a machine")
	name = words[2]
	need("tier", words[1])
	need("machine", words[3])

	step = 1
	variables = patches = ""
	for (i = 4; i <= count; i++)
		read_option(words[i])
	if ((name, step) in programs)
		reject("row " name " already has a step " step)
	programs[name, step] = variables FILENAME arguments
	step_patches[name, step] = patches
	steps[name]++
	stated_at[name] = where
}

# The value of KEY between BEFORE and AFTER, or nothing if the row does not state KEY.
function if_stated(key, before, after)
{
	return needs[name, key] == "" ? "" : before needs[name, key] after
}

function patch_options(    step, names, count, i, seen, options)
{
	for (step = 1; step <= steps[name]; step++) {
		count = split(step_patches[name, step], names)
		for (i = 1; i <= count; i++)
			if (!seen[names[i]]++)
				options = options " --patch selftests/bugs/" names[i] ".patch"
	}
	return options
}

function in_guest(command,    vm)
{
	if (needs[name, "tier"] == "debug") {
		need("kernel", "debug")
		if (needs[name, "expect"] != "warnings")
			command = "(" command "); status=\\$?; selftests/common/clean-log.sh && exit \\$status"
	}
	vm = if_stated("append", "RDMASTRESS_APPEND=", " ") if_stated("vf", "RDMASTRESS_VF=", " ") \
	     "scripts/vm --hca " needs[name, "machine"] if_stated("kernel", " --kernel ") patch_options() \
	     if_stated("link", " --link ") (needs[name, "iommu"] ? " --iommu" : "") \
	     if_stated("memory", " --memory ") if_stated("timeout", " --timeout ") \
	     if_stated("peer", " --peer selftests/") (needs[name, "load"] == "no" ? " --no-load" : "")
	# Double quotes let the host expand the arguments. scripts/vm exits with 123 after an oops.
	return vm " -- \"" command "\"" (needs[name, "expect"] == "crash" ? "; test $? = 123" : "")
}

function row_command(    step, command)
{
	for (step = 1; step <= steps[name]; step++) {
		if (!((name, step) in programs))
			reject("row " name " has no step " step)
		command = command (step > 1 ? " && " : "") programs[name, step]
	}
	if (needs[name, "machine"] == "host")
		return command
	if (needs[name, "machine"] == "build-env")
		return "scripts/env sh -c \"" command "\""
	return in_guest(command)
}

/^# row:/ {
	where = FILENAME ":" FNR
	line = substr($0, length("# row:") + 1)
	while (sub(/\\$/, "", line)) {
		if ((getline) <= 0 || !sub(/^#[ \t]+/, ""))
			reject("a comment has to follow a backslash")
		line = line $0
	}
	read_row(line)
}

END {
	# "exit" comes here too.
	if (rejected)
		exit 1
	for (name in steps) {
		where = stated_at[name]
		print needs[name, "tier"] "\t" (minutes[name] + 0) "\t" name "\t" row_command()
	}
}
