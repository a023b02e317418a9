// SPDX-License-Identifier: GPL-2.0
/* Loading and unloading. A load either sets up everything or leaves nothing. */

#include <linux/module.h>

#include "fakecs.h"

static int __init fakecs_init(void)
{
	int err;

	err = hooks_install();
	if (err)
		return err;
	err = feed_register();
	if (err)
		goto remove_hooks;
	err = devices_register();
	if (err)
		goto unregister_feed;
	return 0;

unregister_feed:
	feed_unregister();
remove_hooks:
	hooks_remove();
	return err;
}
module_init(fakecs_init);

static void __exit fakecs_exit(void)
{
	devices_unregister();
	feed_unregister();
	hooks_remove();
}
module_exit(fakecs_exit);

MODULE_DESCRIPTION("Modelled CoreSight tracers and sinks for etmdb's tests");
MODULE_LICENSE("GPL");
