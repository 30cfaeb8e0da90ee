/* mock_daemon SOCKET STAMP: greets every client with that version stamp, and hangs up. */
#include <endian.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "check.h"

int main(int argc, char **argv)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);

	CHECK_EQ(argc, 3);
	uint64_t stamp = htole64(strtoull(argv[2], NULL, 0)), theirs;

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", argv[1]);
	CHECK_OK(bind(listener, (struct sockaddr *)&address, sizeof(address)));
	CHECK_OK(listen(listener, 8));
	SAY("ready");
	for (int client; (client = accept(listener, NULL, NULL)) >= 0; close(client))
		if (recv(client, &theirs, sizeof(theirs), 0) > 0)
			send(client, &stamp, sizeof(stamp), MSG_NOSIGNAL);
}
