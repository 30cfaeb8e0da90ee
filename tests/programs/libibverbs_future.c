/*
 * Preloaded, this passes for a later libibverbs: the stock one, but with one more op at the start
 * of its table and no new ABI number to say so.
 */
// cc: -shared -fPIC -Wl,--no-as-needed -libverbs
#include <dlfcn.h>
#include <stddef.h>

/* The provider knows a libibverbs by this function. */
void *_verbs_init_and_alloc_context(void *device, int fd, size_t size, void *offset, unsigned driver)
{
	typeof(_verbs_init_and_alloc_context) *stock = dlsym(RTLD_NEXT, __func__);

	return stock(device, fd, size, offset, driver);
}

void verbs_set_ops(void *context, void *const *ops)
{
	void (*stock)(void *, void *const *) = dlsym(RTLD_NEXT, "verbs_set_ops");

	stock(context, ops + 1);
}
