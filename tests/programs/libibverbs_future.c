/*
 * Preloaded, this passes for a later libibverbs: the stock one, but with one more op at the start
 * of its table. With CHANGED_OP in the environment it also says that reg_mr has a new signature.
 */
// cc: -shared -fPIC -Wl,--no-as-needed -libverbs
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

/* The provider knows a libibverbs by this function. */
void *_verbs_init_and_alloc_context(void *device, int fd, size_t size, void *offset, unsigned driver)
{
	typeof(_verbs_init_and_alloc_context) *stock = dlsym(RTLD_NEXT, __func__);

	return stock(device, fd, size, offset, driver);
}

void verbs_set_ops(struct verbs_context *context, void *const *ops)
{
	typeof(verbs_set_ops) *stock = dlsym(RTLD_NEXT, __func__);

	stock(context, ops + 1);
	if (getenv("CHANGED_OP"))
		context->context.ops._compat_reg_mr = NULL;
}
