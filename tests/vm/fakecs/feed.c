// SPDX-License-Identifier: GPL-2.0
/*
 * /dev/fakecs: formatter frames written here go into the next chunk that a sink
 * delivers. This sends captures from real hardware through the real AUX ring.
 */

#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/string.h>
#include <linux/vmalloc.h>

#include "fakecs.h"

#define FEED_SIZE SZ_4M

static DEFINE_RAW_SPINLOCK(feed_lock);
static u8 *feed;
static size_t feed_length;

void feed_drain(struct trace_ram *ram)
{
	size_t done = 0;

	guard(raw_spinlock_irqsave)(&feed_lock);
	for (; done + FRAME_SIZE <= feed_length; done += FRAME_SIZE)
		ram_write(ram, feed + done, FRAME_SIZE);
	/* An incomplete frame waits for its end. */
	feed_length -= done;
	memmove(feed, feed + done, feed_length);
}

static ssize_t feed_append(const u8 *data, size_t length)
{
	guard(raw_spinlock_irqsave)(&feed_lock);
	if (length > FEED_SIZE - feed_length)
		return -ENOSPC;
	memcpy(feed + feed_length, data, length);
	feed_length += length;
	return length;
}

static ssize_t feed_write(struct file *file, const char __user *user_data,
			  size_t length, loff_t *position)
{
	ssize_t result;
	u8 *data;

	if (length > FEED_SIZE)
		return -ENOSPC;
	data = vmemdup_user(user_data, length);
	if (IS_ERR(data))
		return PTR_ERR(data);
	result = feed_append(data, length);
	kvfree(data);
	return result;
}

static const struct file_operations feed_fops = {
	.owner = THIS_MODULE,
	.write = feed_write,
};

static struct miscdevice feed_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "fakecs",
	.fops = &feed_fops,
};

int feed_register(void)
{
	int err;

	feed = vmalloc(FEED_SIZE);
	if (!feed)
		return -ENOMEM;
	err = misc_register(&feed_device);
	if (err)
		vfree(feed);
	return err;
}

void feed_unregister(void)
{
	misc_deregister(&feed_device);
	vfree(feed);
}
