// SPDX-License-Identifier: GPL-2.0
/* Losses on request. Each parameter says how many more times its loss occurs. */

#include <linux/moduleparam.h>

#include "fakecs.h"

static unsigned int remaining[FAULT_COUNT];

module_param_named(refuse, remaining[FAULT_REFUSE], uint, 0644);
MODULE_PARM_DESC(refuse, "A sink is busy when a time slice starts");
module_param_named(skip_copy, remaining[FAULT_SKIP_COPY], uint, 0644);
MODULE_PARM_DESC(skip_copy, "CPUs leave a sink together, and none copies it");
module_param_named(stale, remaining[FAULT_STALE], uint, 0644);
MODULE_PARM_DESC(stale, "A shared sink stays stopped, and is copied again");
module_param_named(collide, remaining[FAULT_COLLIDE], uint, 0644);
MODULE_PARM_DESC(collide, "A TRBE stops halfway through a time slice");

bool fault_strikes(enum fault fault)
{
	unsigned int count = READ_ONCE(remaining[fault]);

	return count && cmpxchg(&remaining[fault], count, count - 1) == count;
}
