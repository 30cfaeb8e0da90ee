/*
 * exports NAME...
 *
 * Shows that each of these exports is needed: it finds a file of uhca0 that libc's own does not.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

#include "check.h"

#define DEVICE "/sys/class/infiniband/uhca0"

/*
 * A letter for each argument: a path to a [d]irectory, [f]ile or [l]ink, AT_FDCWD [c], a [b]uffer
 * and its [s]ize, a [m]ode, a s[t]ream, an [a]ttribute, or [0].
 */
static const struct {
	const char *names, *arguments;
	enum { MINUS_ONE, NULL_POINTER, NOT_ZERO } failure;
} calls[] = {
	{ " open open64 __open_2 __open64_2 access eaccess euidaccess ", "f0", MINUS_ONE },
	{ " openat openat64 __openat_2 __openat64_2 faccessat ", "cf00", MINUS_ONE },
	{ " fopen fopen64 freopen freopen64 ", "fmt", NULL_POINTER },
	{ " opendir canonicalize_file_name realpath __realpath_chk ", "dbs", NULL_POINTER },
	{ " scandir scandir64 chdir stat stat64 lstat lstat64 statfs statfs64 ", "db00", MINUS_ONE },
	{ " fstatat fstatat64 ", "cfb0", MINUS_ONE },
	{ " statx ", "cf00b", MINUS_ONE },
	{ " __xstat __xstat64 __lxstat __lxstat64 ", "0fb", MINUS_ONE },
	{ " __fxstatat __fxstatat64 ", "0cfb0", MINUS_ONE },
	{ " readlink __readlink_chk listxattr llistxattr ", "lbss", MINUS_ONE },
	{ " readlinkat __readlinkat_chk ", "clbss", MINUS_ONE },
	{ " getxattr lgetxattr ", "fabs", MINUS_ONE },
	{ " glob glob64 ", "f00b", NOT_ZERO },
};

static long argument(char letter)
{
	static long buffer[PATH_MAX];

	switch (letter) {
	case 'd': return (long)DEVICE;
	case 'f': return (long)DEVICE "/node_type";
	case 'l': return (long)"/dev/infiniband/uhca0";
	case 'c': return AT_FDCWD;
	case 'b': return (long)buffer;
	case 's': return PATH_MAX;
	case 'm': return (long)"r";
	case 't': return (long)fopen("/dev/null", "r");
	case 'a': return (long)"user.none";
	default: return 0;
	}
}

static int finds_the_file(void *library, const char *name)
{
	long (*function)(long, long, long, long, long) = dlsym(library, name), with[5] = { 0 };
	char word[64];

	snprintf(word, sizeof(word), " %s ", name);
	for (size_t i = 0; function && i < sizeof(calls) / sizeof(calls[0]); i++) {
		if (!strstr(calls[i].names, word))
			continue;
		for (size_t at = 0; calls[i].arguments[at]; at++)
			with[at] = argument(calls[i].arguments[at]);
		long result = function(with[0], with[1], with[2], with[3], with[4]);

		/* A file that lacks the attribute has been found all the same. */
		if (calls[i].failure == MINUS_ONE)
			return (int)result != -1 || errno == ENODATA || errno == ENOTSUP;
		return calls[i].failure == NULL_POINTER ? result != 0 : (int)result == 0;
	}
	FAIL("%s is no function of libc that looks a path up", name);
}

int main(int argc, char **argv)
{
	void *libc = dlopen("libc.so.6", RTLD_NOW);

	for (int i = 1; i < argc; i++) {
		if (!finds_the_file(RTLD_DEFAULT, argv[i]))
			FAIL("the library's %s does not find the file", argv[i]);
		if (finds_the_file(libc, argv[i]))
			FAIL("libc's own %s finds the file", argv[i]);
	}
	printf("needed: %d\n", argc - 1);
}
