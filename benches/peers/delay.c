/* Runs two ranks in network namespaces that a slow link joins, for kernels without netem.
 *
 *   delay MICROSECONDS COMMAND...
 *
 * Each namespace has a TUN device, and a thread for each direction holds every packet for that long.
 * Rank N is pinned to CPU N. It needs root.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* The devices segment nothing, so a packet has up to 64 KiB and its headers. */
enum { HELD = 1024, PACKET = 66 << 10, SECOND = 1000000000 };
static long long delay_ns;
static int devices[2];

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (long long)time.tv_sec * SECOND + time.tv_nsec;
}

static void *relay(void *source) {
    int from = *(int *)source, to = devices[source == devices];
    struct { long long due; ssize_t len; char bytes[PACKET]; } *held = calloc(HELD, sizeof *held);
    if (!held) err(1, "calloc");
    /* The ranks never leave their CPUs by themselves. */
    pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){.sched_priority = 1});
    for (size_t first = 0, end = 0;;) {
        for (; first < end && held[first % HELD].due <= now(); first++)
            if (write(to, held[first % HELD].bytes, held[first % HELD].len) < 0) warn("a packet is lost");
        if (first == end) first = end = 0;
        int has_room = end - first < HELD;
        if (has_room && (held[end % HELD].len = read(from, held[end % HELD].bytes, PACKET)) > 0) {
            held[end++ % HELD].due = now() + delay_ns;
            continue;
        }
        long long wait = first < end ? held[first % HELD].due - now() : SECOND;
        struct timespec limit = {wait / SECOND, wait % SECOND};
        if (wait > 0) ppoll(&(struct pollfd){.fd = from, .events = POLLIN}, has_room, &limit, NULL);
    }
    return NULL;
}

/* Moves this process to a new namespace, and starts a rank there. */
static void start(int rank, char **command) {
    struct ifreq request = {.ifr_name = "slow", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
    if (unshare(CLONE_NEWNET)) err(1, "unshare");
    int device = devices[rank] = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (device < 0 || ioctl(device, TUNSETIFF, &request)) err(1, "/dev/net/tun");
    if (ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)) err(1, "offload");
    char setup[128];
    snprintf(setup, sizeof setup, "ip address add 10.0.0.%d/24 dev slow && ip link set slow up qlen 4096", rank + 1);
    if (system(setup) || system("ip link set lo up")) errx(1, "cannot set up the link");
    pid_t child = fork();
    if (child < 0) err(1, "fork");
    if (child) return;
    cpu_set_t cpu;
    CPU_ZERO(&cpu);
    CPU_SET(rank, &cpu);
    sched_setaffinity(0, sizeof cpu, &cpu);
    setenv("NEARWIRE_RANK", rank ? "1" : "0", 1);
    execvp(*command, command);
    err(1, "%s", *command);
}

int main(int argc, char **argv) {
    if (argc < 3 || (delay_ns = atoll(argv[1]) * 1000) <= 0) errx(2, "usage: delay MICROSECONDS COMMAND...");
    char directory[] = "/tmp/delay-XXXXXX";
    if (!mkdtemp(directory)) err(1, "mkdtemp");
    setenv("NEARWIRE_RENDEZVOUS", directory, 1);
    setenv("NEARWIRE_SIZE", "2", 1);
    setenv("NEARWIRE_INTERFACE", "slow", 1);
    pthread_t thread;
    for (int rank = 0; rank < 2; rank++) start(rank, argv + 2);
    for (int rank = 0; rank < 2; rank++)
        if (pthread_create(&thread, NULL, relay, &devices[rank])) errx(1, "cannot start a thread");
    int failed = 0;
    for (int status; wait(&status) > 0;) failed |= status != 0;
    rmdir(directory);
    return failed;
}
