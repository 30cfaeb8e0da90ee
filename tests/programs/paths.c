// Calls libc's path functions in the ways, and at the times, that an interposer can get wrong.
// cc: -fexceptions
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

#define DEVICE "/sys/class/infiniband/uhca0"

// An allocator that looks at files, as jemalloc does. It must never be entered from itself.
void *__libc_malloc(size_t);
static __thread int depth, allocations;

void *malloc(size_t size)
{
	static int ready;
	allocations++;
	if (__atomic_load_n(&ready, __ATOMIC_RELAXED) == 0) {
		if (depth++)
			abort();
		close(open("/sys/kernel/mm/transparent_hugepage/enabled", O_RDONLY));
		depth--;
		__atomic_store_n(&ready, 1, __ATOMIC_RELAXED);
	}
	return __libc_malloc(size);
}

// This runs before the constructor of any library.
static int early = -1;
static void before_constructors(void) { early = access("/dev/null", F_OK); }
__attribute__((used, section(".preinit_array"))) static void (*preinit)(void) = before_constructors;

static void note(void *flag) { *(int *)flag = 1; }
static int cleaned_up;

static void *cancelled_in_open(void *path)
{
	pthread_cleanup_push(note, &cleaned_up);
	pthread_cancel(pthread_self());
	open(path, O_RDONLY);
	pthread_cleanup_pop(0);
	return NULL;
}

int main(void)
{
	struct stat status;
	CHECK(early == 0 && dlerror() == NULL);

	int before = allocations;
	errno = EDOM;
	CHECK(stat("/dev/null", &status) == 0 && access("/sys/class", F_OK) == 0);
	CHECK(errno == EDOM && allocations == before);
	CHECK(stat("/dev/infiniband/uhca0", &status) == 0 && S_ISCHR(status.st_mode));
	CHECK(errno == EDOM);

	const char *volatile null = NULL;
	CHECK(open(null, O_RDONLY) == -1 && errno == EFAULT);
	char overlong[2 * PATH_MAX] = DEVICE;
	memset(overlong + strlen(DEVICE), '/', PATH_MAX);
	CHECK(access(overlong, F_OK) == -1 && errno == ENAMETOOLONG);

	umask(0);
	int fd = open("made", O_CREAT | O_WRONLY, 0642);
	CHECK(fstat(fd, &status) == 0 && (status.st_mode & 0777) == 0642);

	// What a program that was built before glibc 2.33 calls for stat.
	int (*xstat)(int, const char *, struct stat *) = dlsym(RTLD_DEFAULT, "__xstat");
	CHECK(xstat(0, DEVICE, &status) == 0 && S_ISDIR(status.st_mode));

	struct dirent **entries;
	glob_t found;
	char *real = realpath(DEVICE "/device", NULL);
	CHECK(real && access(real, X_OK) == 0 && realpath(DEVICE "/../..", overlong));
	CHECK(fopen("//sys/class//infiniband//uhca0/node_type", "r"));
	CHECK(scandir(DEVICE "/ports", &entries, NULL, alphasort) == 3);
	CHECK(glob("/sys/class/infiniband/uhca*/ports/*/state", 0, NULL, &found) == 0);
	CHECK(found.gl_pathc == 1 && strcmp(found.gl_pathv[0], DEVICE "/ports/1/state") == 0);

	char *paths[] = {"/dev/null", DEVICE "/node_type"};
	for (int i = 0; i < 2; i++) {
		pthread_t thread;
		void *result;
		cleaned_up = 0;
		CHECK(pthread_create(&thread, NULL, cancelled_in_open, paths[i]) == 0);
		CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED && cleaned_up);
	}
	puts("passed");
}
