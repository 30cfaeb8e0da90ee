/* Checks that end a test program with the place and the cause. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(format, ...)                                                          \
	do {                                                                       \
		fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, ##__VA_ARGS__); \
		exit(1);                                                           \
	} while (0)

#define CHECK(condition)                                                           \
	do {                                                                       \
		if (!(condition))                                                  \
			FAIL("%s is false (errno: %s)", #condition, strerror(errno)); \
	} while (0)

#define CHECK_EQ(found, wanted)                                                    \
	do {                                                                       \
		long long found_ = (found), wanted_ = (wanted);                    \
		if (found_ != wanted_)                                             \
			FAIL("%s is %lld, not %s (%lld)", #found, found_, #wanted, wanted_); \
	} while (0)

/* For the verbs that return 0 or an error number. */
#define CHECK_OK(call)                                                             \
	do {                                                                       \
		int result_ = (call);                                              \
		if (result_)                                                       \
			FAIL("%s: %s", #call, strerror(result_ > 0 ? result_ : errno)); \
	} while (0)

/* Prints a line that the test waits for. */
#define SAY(format, ...) (printf(format "\n", ##__VA_ARGS__), fflush(stdout))

/* The test's next line on standard input, without its newline, or NULL at the end. */
static inline const char *next_line(void)
{
	static char line[256];

	if (!fgets(line, sizeof(line), stdin))
		return NULL;
	line[strcspn(line, "\n")] = 0;
	return line;
}

/* Prints `line`, and waits until the test answers with any line. */
static inline void pause_at(const char *line)
{
	SAY("%s", line);
	CHECK(next_line());
}

static inline int is_asleep(int thread_id)
{
	char path[64], state = 0;
	FILE *stat;

	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", thread_id);
	CHECK(stat = fopen(path, "r"));
	CHECK_EQ(fscanf(stat, "%*d %*s %c", &state), 1);
	fclose(stat);
	return state == 'S';
}
