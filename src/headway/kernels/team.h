/* Divides a kernel's tasks among threads, on a host that may have other work too.
 *
 * OpenMP ends each parallel region with a barrier, where the threads spin until all have come. A
 * decoder's step has some 150 regions, so one thread without a core stalls it 150 times. A team has
 * no barrier: the caller does every task that no helper has claimed, and waits only for those begun.
 */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#define MAX_THREADS 256
#define CLAIMS 3        /* a claim takes a third of what is left: each one stalls the prefetches */
#define SPIN_NS 200000L /* outlasts the gap between two kernels of one batch */
#define TURN_NS 500000L /* shorter than the operating system's time slice */
#define LOST_NS 500000L /* a helper that is away for longer shares its core with other work */
#define MAX_REST_NS 128000000L

typedef struct Job Job;

/* What one thread keeps between its tasks of a job. */
typedef struct {
    float *scratch;
    long packed_row; /* the first of the rows that are in `scratch`, or -1 */
} Workspace;

typedef struct {
    _Alignas(64) atomic_long count;
} Counter;

struct Job {
    void (*run)(const Job *, long task, Workspace *);
    const Kernels *kernels;
    const void *problem;
    long tasks, scratch_floats;
    int threads;
    Counter *claimed; /* of each thread's even part of the tasks */
};

typedef struct {
    pthread_cond_t condition;
    atomic_int has_sleepers;
} Signal;

typedef struct {
    pthread_t helpers[MAX_THREADS];
    int size;
    pthread_mutex_t lock;
    Signal opened, left;
    _Alignas(64) atomic_long round; /* odd while `job` is open to helpers; -1 ends them */
    Job *job;
    atomic_int inside, numbered;
} Team;

/* Does the thread's own part in order, which keeps its reads sequential, and then the others'. */
static int work(Job *job, int thread)
{
    Workspace own = {aligned_alloc(64, (job->scratch_floats / 16 + 1) * 64), -1};
    const int has_memory = own.scratch != NULL;

    for (int i = 0; has_memory && i < job->threads; i++) {
        const long part = (thread + i) % job->threads, first = job->tasks * part / job->threads;
        const long count = job->tasks * (part + 1) / job->threads - first;
        atomic_long *claimed = &job->claimed[part].count;
        for (long left; (left = count - *claimed) > 0;) {
            const long size = CEILING(left, CLAIMS), next = atomic_fetch_add(claimed, size);
            for (long task = next; task < LESSER(next + size, count); task++)
                job->run(job, first + task, &own);
        }
    }
    free(own.scratch);
    return has_memory;
}

static long now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Spins for a short time, and then sleeps until `wake`. */
#define WAIT_UNTIL(ready, team, signal)                                \
    for (const long until_ns = now_ns() + SPIN_NS; !(ready);) {        \
        if (now_ns() < until_ns)                                       \
            continue;                                                  \
        pthread_mutex_lock(&team->lock);                               \
        team->signal.has_sleepers = 1;                                 \
        if (!(ready))                                                  \
            pthread_cond_wait(&team->signal.condition, &team->lock);   \
        pthread_mutex_unlock(&team->lock);                             \
    }

static void wake(Team *team, Signal *signal)
{
    if (signal->has_sleepers && atomic_exchange(&signal->has_sleepers, 0)) {
        pthread_mutex_lock(&team->lock); /* a thread that is about to sleep holds it */
        pthread_mutex_unlock(&team->lock);
        pthread_cond_broadcast(&signal->condition);
    }
}

/* A helper that loses its core within a task holds up the caller, so it offers the core between
 * jobs. If other work keeps taking it, the helper rests, for longer each time: it would add little,
 * and waiting for a core uses up its container's share of the host. Returns the next rest. */
static long offer_core(long rest_ns)
{
    const long offered_ns = now_ns();

    sched_yield();
    if (now_ns() - offered_ns < LOST_NS)
        return rest_ns * 3 / 4;
    if (rest_ns > LOST_NS)
        nanosleep(&(struct timespec){.tv_nsec = rest_ns}, NULL);
    return LESSER(2 * rest_ns + LOST_NS, MAX_REST_NS);
}

static void *help(void *argument)
{
    Team *team = argument;
    const int thread = ++team->numbered;

    for (long round = 0, turn_ends_ns = 0, rest_ns = 0; round >= 0;) {
        WAIT_UNTIL(team->round != round, team, opened);
        if (now_ns() > turn_ends_ns) {
            rest_ns = offer_core(rest_ns);
            turn_ends_ns = now_ns() + TURN_NS;
        }
        if ((round = team->round) % 2 != 1)
            continue;
        team->inside++;
        if (team->round == round && thread < team->job->threads)
            work(team->job, thread);
        if (--team->inside == 0)
            wake(team, &team->left);
    }
    return NULL;
}

static void end_team(void *argument)
{
    Team *team = argument;

    team->round = -1;
    wake(team, &team->opened);
    for (int i = 0; i < team->size; i++)
        pthread_join(team->helpers[i], NULL);
    free(team);
}

static pthread_key_t team_key;

static void forget_team(void)
{
    pthread_setspecific(team_key, NULL); /* a forked process has none of the helpers */
}

static int set_up_teams(void)
{
    return !pthread_key_create(&team_key, end_team) && !pthread_atfork(NULL, NULL, forget_team);
}

/* The calling thread's team, which ends with it. It may have fewer helpers than were asked for. */
static Team *team_of(int helpers)
{
    Team *team = pthread_getspecific(team_key);

    if (!team && (team = aligned_alloc(64, sizeof *team))) {
        *team = (Team){.lock = PTHREAD_MUTEX_INITIALIZER, .opened = {PTHREAD_COND_INITIALIZER},
                       .left = {PTHREAD_COND_INITIALIZER}};
        pthread_setspecific(team_key, team);
    }
    while (team && team->size < helpers &&
           pthread_create(&team->helpers[team->size], NULL, help, team) == 0)
        team->size++;
    return team;
}

/* Returns 0 if there was no memory. */
static int run_job(Job job, int threads)
{
    Counter claimed[job.threads = LESSER(threads, MAX_THREADS)];
    Team *team = job.threads > 1 && job.tasks > 1 ? team_of(job.threads - 1) : NULL;

    job.claimed = memset(claimed, 0, sizeof claimed);
    if (!team)
        return work(&job, 0);
    team->job = &job;
    team->round++;
    wake(team, &team->opened);
    const int done = work(&job, 0);
    team->round++;
    WAIT_UNTIL(team->inside == 0, team, left);
    return done;
}
