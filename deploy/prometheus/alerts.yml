# Alerts for rackem. Each cluster is one Prometheus job, whose name begins with "rackem".
# The leader gives the cluster's metrics, so those alerts drop `instance` and outlast a change of leader.
groups:
  - name: rackem-controllers
    rules:
      - alert: RackemUnreachable
        expr: max by (job) (up{job=~"rackem.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: 'No target of {{ $labels.job }} can be scraped'
          description: 'Run `rackem doctor cluster`. If that passes, the scrape token may have expired or been revoked.'

      - alert: RackemNoLeader
        expr: max by (job) (rackem_raft_has_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'The controllers have no leader'
          description: 'Jobs go on, and none can start. Follow "A lost quorum" in the runbook.'

      - alert: RackemControllerDown
        expr: max by (job, peer) (rackem_raft_peer_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Controller {{ $labels.peer }} does not answer the leader'
          description: 'Follow "A dead controller" in the runbook, before another fails.'

      - alert: RackemControllerBehind
        expr: >-
          max by (job, peer) (rackem_raft_peer_lag_entries) > 1000
          and max by (job, peer) (rackem_raft_peer_up) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Controller {{ $labels.peer }} is far behind the leader'
          description: 'Look at its disk and its network.'

      - alert: RackemFrequentElections
        expr: max by (job) (changes(rackem_raft_term[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: 'The leader keeps changing'
          description: 'Look for a slow disk, a starved CPU or lost packets on the controllers.'

      - alert: RackemDiskSlow
        expr: histogram_quantile(0.99, rate(rackem_store_flush_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The store of {{ $labels.instance }} is slow to flush'
          description: 'Give the controller a local SSD of its own.'

      - alert: RackemDiskFilling
        expr: >-
          rackem_store_disk_free_bytes < 20 * 2^30
          and rackem_store_disk_free_bytes < 0.1 * rackem_store_disk_size_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The disk of {{ $labels.instance }} is nearly full'
          description: 'Make room. A controller stops when its disk is full.'

      - alert: RackemMixedVersions
        expr: count by (job) (count by (job, version) (rackem_build_info)) > 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: 'The controllers run different releases'
          description: 'Finish the upgrade.'

      - alert: RackemCallsFailing
        expr: >-
          sum by (job) (rate(rackem_api_calls_total{code=~"Unavailable|DeadlineExceeded|Internal|DataLoss"}[5m]))
          / sum by (job) (rate(rackem_api_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Over 5% of calls fail through no fault of their callers'
          description: "Read the leader's log, and look at its load."

      - alert: RackemPlannerBusy
        expr: max by (job) (rate(rackem_planner_pass_duration_seconds_sum[5m])) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The planner has almost no time to spare'
          description: 'Jobs start late. Look for a flood of jobs of many different shapes.'

      - alert: RackemSchedulerFault
        expr: >-
          max by (job) (increase(rackem_scheduler_panics_total[10m])) > 0
          or max by (job) (increase(rackem_scheduler_refused_decisions_total[10m])) > 0
          or max by (job) (rackem_jobs_set_aside) > 0
        labels: {severity: warning}
        annotations:
          summary: 'The scheduler has met a bug of its own'
          description: "Report it with the leader's log. A job that is set aside waits until it is updated."

  - name: rackem-cluster
    rules:
      - alert: RackemTopologyStale
        expr: max by (job) (rackem_topology_last_success_age_seconds{origin="service"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Topology discovery has not succeeded for over 30 minutes'
          description: 'The last good version is in use. `rackem topology history` gives the cause.'

      - alert: RackemTopologyMismatch
        expr: max by (job) (rackem_nodes_with_condition{kind="domain"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Trays in another NVLink domain than their block's: {{ $value }}"
          description: 'They take no multi-node work. `rackem doctor cluster` names them.'

      - alert: RackemNodesCutOff
        expr: max by (job) (rackem_nodes_with_condition{kind="cut-off"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Trays without their NVLink domain, IMEX peers or an RDMA port: {{ $value }}'
          description: 'They take no multi-node work. `rackem nodes` gives each cause.'

      - alert: RackemJobsStalled
        expr: max by (job) (rackem_jobs_stalled) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Jobs that hold GPUs and have stalled: {{ $value }}'
          description: '`rackem jobs` marks them, and `rackem why ID` gives the cause. Tell their owners.'

      - alert: RackemChannelsQuarantined
        expr: max by (job) (rackem_imex_channels{state="quarantined"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Quarantined IMEX channels: {{ $value }}'
          description: 'A node has not confirmed that a job has ended. Bring it back, or power it off and run `rackem node confirm-dead`.'

      - alert: RackemChannelsExhausted
        expr: max by (job) (rackem_imex_channels_fewest_free) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'An IMEX domain has no free channel'
          description: 'No job can start there. Free quarantined channels, or raise NVreg_ImexChannelCount.'

      - alert: RackemNodesDown
        expr: max by (job) (rackem_nodes{state="down"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Nodes that are down: {{ $value }}'
          description: '`rackem nodes` names them. Run `rackem doctor` on any that is powered on.'

      - alert: RackemCapacityLost
        expr: >-
          max by (job) (rackem_gpus{state="out_of_service"})
          / sum by (job) (max by (job, state) (rackem_gpus)) > 0.2
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: 'Over 20% of the GPUs are out of service'
          description: 'Unless this is maintenance, look for a fault of power or the network, or a bad health check.'

      - alert: RackemNodeNeedsPerson
        expr: max by (job, node) (rackem_node_condition{kind=~"needs-person|quarantined"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Node {{ $labels.node }} needs a person'
          description: '`rackem nodes` gives the cause. Mend it, and run `rackem node resume`.'

      - alert: RackemCheckFailsEverywhere
        expr: max by (job) (rackem_nodes_failing_together) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'A check has begun to fail on {{ $value }} nodes together'
          description: 'They take no new work, and their jobs go on. `rackem nodes` names the check. Look at its script, and at what the nodes share.'

      - alert: RackemTraysConvicted
        expr: max by (job) (rackem_trays_convicted) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: 'Trays that were found bad and are still out: {{ $value }}'
          description: '`rackem nodes` gives the cause of each, and how far its repair is.'

      - alert: RackemBlockSuspect
        expr: max by (job) (rackem_blocks_suspect) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Blocks in which a group check fails and no tray explains that: {{ $value }}'
          description: 'They still take work. `rackem nodes` marks their trays. Look at the switches and cables, and run `rackem check` again.'

      - alert: RackemGroupChecksSlow
        expr: max by (job) (rackem_trays_under_test) / sum by (job) (max by (job, state) (rackem_nodes)) > 0.2
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: 'Over 20% of the trays have been under test for two hours'
          description: 'Look for a group check that hangs until its `timeout`, or whose `interval` is too short.'

      - alert: RackemWitnessesUnreachable
        expr: max by (job) (rackem_nodes_with_condition{kind="no-witnesses"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Nodes that cannot reach the witnesses: {{ $value }}'
          description: 'If one falls silent, its jobs wait for a person. Open UDP port 7403 between the trays.'

      - alert: RackemNotificationsFailing
        expr: sum by (job, receiver) (increase(rackem_notifications_total{result=~"failed|refused"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Notifications by {{ $labels.receiver }} keep failing'
          description: 'The log of the leader has the cause. Each is tried for a day, unless the receiver refuses it.'

      - alert: RackemNotifySettingsDiffer
        expr: max by (job, receiver) (rackem_notify_configured) > min by (job, receiver) (rackem_notify_configured)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Only some controllers can notify by {{ $labels.receiver }}'
          description: 'Give every controller.toml the same [notify], and restart the controllers that lacked it.'

      - alert: RackemIsolationOff
        expr: max by (job) (rackem_nodes_unenforced) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Nodes that run jobs with no sandbox: {{ $value }}'
          description: 'Run their daemons as root, without `unenforced`.'

      - alert: RackemTraysStranded
        expr: max by (job) (rackem_trays_stranded) / sum by (job) (max by (job, state) (rackem_nodes)) > 0.15
        for: 2h
        labels: {severity: info}
        annotations:
          summary: 'Over 15% of the trays are stranded'
          description: 'Smaller segments would start more work. `rackem capacity` shows which fit.'
