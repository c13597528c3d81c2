// SPDX-License-Identifier: GPL-2.0
/* Usage: allocate COUNT -- make the kernel allocate and free slabs and pages, with no RDMA. */

#include <err.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	if (argc != 2)
		errx(2, "usage: allocate COUNT");

	for (int count = atoi(argv[1]); count > 0; count--) {
		int ends[2];

		if (pipe(ends) || write(ends[1], "", 1) != 1 || close(ends[0]) || close(ends[1]))
			err(1, "pipe");
	}
	return 0;
}
