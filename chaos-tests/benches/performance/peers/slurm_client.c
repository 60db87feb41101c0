/* Submits an empty script for each "NODES MINUTES" line of a file, until the file or the time is used up.
 * Prints the submissions a second.
 *
 * slurm_client FILE THREADS SECONDS
 */
#include <pthread.h>
#include <slurm/slurm.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MOST_JOBS = 1000000, MOST_THREADS = 64 };
static unsigned nodes[MOST_JOBS], minutes[MOST_JOBS];
static int count;
static atomic_int next, done;
static double deadline;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void *submit(void *unused) {
    char *environment[] = {"PATH=/usr/bin:/bin"};
    for (int place; now() < deadline && (place = next++) < count; done++) {
        job_desc_msg_t job;
        submit_response_msg_t *answer;
        slurm_init_job_desc_msg(&job);
        job.name = "bench";
        job.script = "#!/bin/sh\n";
        job.min_nodes = job.max_nodes = nodes[place];
        job.time_limit = minutes[place];
        job.user_id = job.group_id = 0;
        job.work_dir = "/";
        job.std_out = "/dev/null";
        job.environment = environment;
        job.env_size = 1;
        if (slurm_submit_batch_job(&job, &answer) != 0) {
            slurm_perror("submit");
            exit(1);
        }
        slurm_free_submit_response_response_msg(answer);
    }
    return unused;
}

int main(int argc, char **argv) {
    FILE *file = argc == 4 ? fopen(argv[1], "r") : NULL;
    int threads = file ? atoi(argv[2]) : 0;
    if (threads < 1 || threads > MOST_THREADS) {
        fputs("usage: slurm_client FILE THREADS SECONDS\n", stderr);
        return 2;
    }
    while (count < MOST_JOBS && fscanf(file, "%u %u", &nodes[count], &minutes[count]) == 2)
        count++;
    slurm_init(NULL);
    pthread_t ids[MOST_THREADS];
    double start = now();
    deadline = start + atof(argv[3]);
    for (int i = 0; i < threads; i++)
        pthread_create(&ids[i], NULL, submit, NULL);
    for (int i = 0; i < threads; i++)
        pthread_join(ids[i], NULL);
    printf("%f\n", done / (now() - start));
    return 0;
}
