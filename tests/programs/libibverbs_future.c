/*
 * Preloaded, this passes for a later libibverbs: the stock one, but with one more op at the start
 * of its table and no new ABI number to say so. The provider knows it by the file's name.
 */
// cc: -shared -fPIC -Wl,--no-as-needed -libverbs
#include <dlfcn.h>

void verbs_set_ops(void *context, void *const *ops)
{
	void (*stock)(void *, void *const *) = dlsym(RTLD_NEXT, "verbs_set_ops");

	stock(context, ops + 1);
}
