/* Preloaded, this fails the Nth system call that writes to the disk, counted from `fail_from`. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

static atomic_long calls;
static long first, last;
static int error;

/* Calls `from` to `to` fail with `code`, or with 0 write half. It returns how many calls there were since last time. */
long fail_from(long from, long to, int code) {
    first = from, last = to, error = code;
    return atomic_exchange(&calls, 0);
}

static int fails(int descriptor) {
    struct stat status;
    if (descriptor != -1 && (descriptor < 3 || fstat(descriptor, &status) || S_ISFIFO(status.st_mode))) return 0;
    long number = ++calls;
    if (number < first || number > last) return 0;
    errno = error ? error : EIO;
    return 1;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t write(int fd, const void *data, size_t size) {
    return !fails(fd) ? REAL(write)(fd, data, size) : error ? -1 : REAL(write)(fd, data, size / 2);
}

ssize_t pwrite(int fd, const void *data, size_t size, off_t at) {
    return !fails(fd) ? REAL(pwrite)(fd, data, size, at) : error ? -1 : REAL(pwrite)(fd, data, size / 2, at);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t at) { return pwrite(fd, data, size, at); }

ssize_t writev(int fd, const struct iovec *parts, int count) {
    return !fails(fd) ? REAL(writev)(fd, parts, count) : error ? -1 : REAL(writev)(fd, parts, count / 2);
}

int fsync(int fd) { return fails(fd) ? -1 : REAL(fsync)(fd); }

int fdatasync(int fd) { return fails(fd) ? -1 : REAL(fdatasync)(fd); }

int rename(const char *from, const char *to) { return fails(-1) ? -1 : REAL(rename)(from, to); }
