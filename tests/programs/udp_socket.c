/* udp_socket ADDRESS PORT: holds that port, and sends a datagram for each line "ADDRESS PORT HEX". */
#include <netdb.h>

#include "check.h"

static struct addrinfo *parse(const char *address, const char *port)
{
	struct addrinfo *found, hints = { .ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM };

	CHECK_EQ(getaddrinfo(address, port, &hints, &found), 0);
	return found;
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	struct addrinfo *own = parse(argv[1], argv[2]);
	int fd = socket(own->ai_family, SOCK_DGRAM, 0);

	CHECK_OK(bind(fd, own->ai_addr, own->ai_addrlen));
	SAY("bound");
	for (const char *line; (line = next_line());) {
		char address[64], port[8], hex[256] = "";
		unsigned char bytes[128];
		size_t len = 0;

		CHECK(sscanf(line, "%63s %7s %255s", address, port, hex) >= 2);
		while (sscanf(hex + 2 * len, "%2hhx", &bytes[len]) == 1)
			len++;
		struct addrinfo *to = parse(address, port);
		CHECK_EQ(sendto(fd, bytes, len, 0, to->ai_addr, to->ai_addrlen), len);
		freeaddrinfo(to);
	}
}
