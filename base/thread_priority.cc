#include "base/thread_priority.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

namespace sparch {
namespace {

// On Linux each thread has its own value, and the main thread's id is that of the process.
int NicenessOf(pid_t thread) { return getpriority(PRIO_PROCESS, static_cast<id_t>(thread)); }

}  // namespace

void SetLowPriority(int niceness) {
  const sched_param none{};
  sched_setscheduler(0, SCHED_BATCH, &none);
  setpriority(PRIO_PROCESS, 0, NicenessOf(getpid()) + niceness);
}

bool HasLowPriority() {
  const pid_t main_thread = getpid();
  return NicenessOf(0) > NicenessOf(main_thread) ||
         (sched_getscheduler(0) == SCHED_BATCH && sched_getscheduler(main_thread) != SCHED_BATCH);
}

}  // namespace sparch
