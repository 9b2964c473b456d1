/* Preloaded, this adds 2 ms to every fsync, so that a virtual disk behaves like an ordinary SSD. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int fd) {
    usleep(2000);
    return syscall(call, fd);
}

int fsync(int fd) { return slowly(SYS_fsync, fd); }
int fdatasync(int fd) { return slowly(SYS_fdatasync, fd); }
