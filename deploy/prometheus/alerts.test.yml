# promtool test rules alerts.test.yml
# In each test the cluster "rackem" has the trouble, and "rackem-well" comes near it and must stay quiet.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="rackem",instance="a"}', values: '0x60'}
      - {series: 'up{job="rackem-well",instance="a"}', values: '1x60'}
      - {series: 'up{job="rackem-well",instance="b"}', values: '0x60'}
      - {series: 'up{job="other",instance="a"}', values: '0x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemUnreachable
        exp_alerts:
          - exp_labels: {job: rackem, severity: critical}
            exp_annotations:
              summary: 'No target of rackem can be scraped'
              description: 'Run `rackem doctor cluster`. If that passes, the scrape token may have expired or been revoked.'

  - interval: 1m
    input_series:
      - {series: 'rackem_raft_has_leader{job="rackem",instance="a"}', values: '0x60'}
      - {series: 'rackem_raft_has_leader{job="rackem-well",instance="a"}', values: '1x60'}
      - {series: 'rackem_raft_has_leader{job="rackem-well",instance="b"}', values: '0x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemNoLeader
        exp_alerts:
          - exp_labels: {job: rackem, severity: critical}
            exp_annotations:
              summary: 'The controllers have no leader'
              description: 'Jobs go on, and none can start. Follow "A lost quorum" in the runbook.'

  - interval: 1m
    input_series:
      - {series: 'rackem_raft_peer_up{job="rackem",instance="a",peer="c2"}', values: '0x60'}
      - {series: 'rackem_raft_peer_up{job="rackem-well",instance="a",peer="c2"}', values: '1x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemControllerDown
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning, peer: c2}
            exp_annotations:
              summary: 'Controller c2 does not answer the leader'
              description: 'Follow "A dead controller" in the runbook, before another fails.'

  - interval: 1m
    input_series:
      - {series: 'rackem_raft_peer_lag_entries{job="rackem",instance="a",peer="c2"}', values: '5000x60'}
      - {series: 'rackem_raft_peer_up{job="rackem",instance="a",peer="c2"}', values: '1x60'}
      - {series: 'rackem_raft_peer_lag_entries{job="rackem-well",instance="a",peer="c2"}', values: '20x60'}
      - {series: 'rackem_raft_peer_up{job="rackem-well",instance="a",peer="c2"}', values: '1x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemControllerBehind
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning, peer: c2}
            exp_annotations:
              summary: 'Controller c2 is far behind the leader'
              description: 'Look at its disk and its network.'

  - interval: 1m
    input_series:
      - {series: 'rackem_raft_term{job="rackem",instance="a"}', values: '1+1x60'}
      - {series: 'rackem_raft_term{job="rackem-well",instance="a"}', values: '1x50 2x10'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemFrequentElections
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'The leader keeps changing'
              description: 'Look for a slow disk, a starved CPU or lost packets on the controllers.'

  - interval: 1m
    input_series:
      - {series: 'rackem_store_flush_duration_seconds_bucket{job="rackem",instance="a",le="0.25"}', values: '0+50x60'}
      - {series: 'rackem_store_flush_duration_seconds_bucket{job="rackem",instance="a",le="1.0"}', values: '0+100x60'}
      - {series: 'rackem_store_flush_duration_seconds_bucket{job="rackem",instance="a",le="+Inf"}', values: '0+100x60'}
      - {series: 'rackem_store_flush_duration_seconds_bucket{job="rackem-well",instance="a",le="0.25"}', values: '0+100x60'}
      - {series: 'rackem_store_flush_duration_seconds_bucket{job="rackem-well",instance="a",le="+Inf"}', values: '0+100x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemDiskSlow
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning, instance: a}
            exp_annotations:
              summary: 'The store of a is slow to flush'
              description: 'Give the controller a local SSD of its own.'

  - interval: 1m
    input_series:
      - {series: 'rackem_store_disk_free_bytes{job="rackem",instance="a"}', values: '1e9x60'}
      - {series: 'rackem_store_disk_size_bytes{job="rackem",instance="a"}', values: '1e11x60'}
      - {series: 'rackem_store_disk_free_bytes{job="rackem-well",instance="a"}', values: '5e10x60'}
      - {series: 'rackem_store_disk_size_bytes{job="rackem-well",instance="a"}', values: '1e12x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemDiskFilling
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning, instance: a}
            exp_annotations:
              summary: 'The disk of a is nearly full'
              description: 'Make room. A controller stops when its disk is full.'

  - interval: 1m
    input_series:
      - {series: 'rackem_build_info{job="rackem",instance="a",version="1"}', values: '1x400'}
      - {series: 'rackem_build_info{job="rackem",instance="a",version="2"}', values: '1x400'}
      - {series: 'rackem_build_info{job="rackem-well",instance="a",version="1",controller="c1"}', values: '1x400'}
      - {series: 'rackem_build_info{job="rackem-well",instance="a",version="1",controller="c2"}', values: '1x400'}
    alert_rule_test:
      - eval_time: 390m
        alertname: RackemMixedVersions
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'The controllers run different releases'
              description: 'Finish the upgrade.'

  - interval: 1m
    input_series:
      - {series: 'rackem_api_calls_total{job="rackem",instance="a",code="Ok"}', values: '0+90x60'}
      - {series: 'rackem_api_calls_total{job="rackem",instance="a",code="Unavailable"}', values: '0+10x60'}
      - {series: 'rackem_api_calls_total{job="rackem-well",instance="a",code="NotFound"}', values: '0+90x60'}
      - {series: 'rackem_api_calls_total{job="rackem-well",instance="a",code="Unavailable"}', values: '0+1x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemCallsFailing
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Over 5% of calls fail through no fault of their callers'
              description: "Read the leader's log, and look at its load."

  - interval: 1m
    input_series:
      - {series: 'rackem_planner_pass_duration_seconds_sum{job="rackem",instance="a"}', values: '0+55x60'}
      - {series: 'rackem_planner_pass_duration_seconds_sum{job="rackem-well",instance="a"}', values: '0+5x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemPlannerBusy
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'The planner has almost no time to spare'
              description: 'Jobs start late. Look for a flood of jobs of many different shapes.'

  - interval: 1m
    input_series:
      - {series: 'rackem_scheduler_panics_total{job="rackem",instance="a"}', values: '0x55 1x5'}
      - {series: 'rackem_scheduler_panics_total{job="rackem-well",instance="a"}', values: '1x60'}
      - {series: 'rackem_jobs_set_aside{job="rackem-well",instance="a"}', values: '0x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemSchedulerFault
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'The scheduler has met a bug of its own'
              description: "Report it with the leader's log. A job that is set aside waits until it is updated."

  - interval: 1m
    input_series:
      - {series: 'rackem_topology_last_success_age_seconds{job="rackem",instance="a",origin="service"}', values: '0+60x60'}
      - {series: 'rackem_topology_last_success_age_seconds{job="rackem-well",instance="a",origin="service"}', values: '200x60'}
      - {series: 'rackem_topology_last_success_age_seconds{job="rackem-well",instance="a",origin="api"}', values: '9000x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemTopologyStale
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Topology discovery has not succeeded for over 30 minutes'
              description: 'The last good version is in use. `rackem topology history` gives the cause.'

  - interval: 1m
    input_series:
      - {series: 'rackem_nodes_with_condition{job="rackem",instance="a",kind="domain"}', values: '2x60'}
      - {series: 'rackem_nodes_with_condition{job="rackem-well",instance="a",kind="domain"}', values: '0x60'}
      - {series: 'rackem_nodes_with_condition{job="rackem-well",instance="a",kind="drain"}', values: '2x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemTopologyMismatch
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: "Trays in another NVLink domain than their block's: 2"
              description: 'They take no multi-node work. `rackem doctor cluster` names them.'

  - interval: 1m
    input_series:
      - {series: 'rackem_nodes_with_condition{job="rackem",instance="a",kind="cut-off"}', values: '18x60'}
      - {series: 'rackem_nodes_with_condition{job="rackem-well",instance="a",kind="cut-off"}', values: '0x55 1x5'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemNodesCutOff
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Trays without their NVLink domain, IMEX peers or an RDMA port: 18'
              description: 'They take no multi-node work. `rackem nodes` gives each cause.'

  - interval: 1m
    input_series:
      - {series: 'rackem_jobs_stalled{job="rackem",instance="a"}', values: '2x60'}
      - {series: 'rackem_jobs_stalled{job="rackem-well",instance="a"}', values: '0x55 2x5'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemJobsStalled
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Jobs that hold GPUs and have stalled: 2'
              description: '`rackem jobs` marks them, and `rackem why ID` gives the cause. Tell their owners.'

  - interval: 1m
    input_series:
      - {series: 'rackem_imex_channels{job="rackem",instance="a",state="quarantined"}', values: '2x40 stale'}
      # The leader changes.
      - {series: 'rackem_imex_channels{job="rackem",instance="b",state="quarantined"}', values: '_x41 2x19'}
      - {series: 'rackem_imex_channels{job="rackem-well",instance="a",state="quarantined"}', values: '2x20 0x40'}
      - {series: 'rackem_imex_channels{job="rackem-well",instance="a",state="in_use"}', values: '9x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemChannelsQuarantined
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Quarantined IMEX channels: 2'
              description: 'A node has not confirmed that a job has ended. Bring it back, or power it off and run `rackem node confirm-dead`.'

  - interval: 1m
    input_series:
      - {series: 'rackem_imex_channels_fewest_free{job="rackem",instance="a"}', values: '0x60'}
      - {series: 'rackem_imex_channels_fewest_free{job="rackem-well",instance="a"}', values: '1x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemChannelsExhausted
        exp_alerts:
          - exp_labels: {job: rackem, severity: critical}
            exp_annotations:
              summary: 'An IMEX domain has no free channel'
              description: 'No job can start there. Free quarantined channels, or raise NVreg_ImexChannelCount.'

  - interval: 1m
    input_series:
      - {series: 'rackem_nodes{job="rackem",instance="a",state="down"}', values: '2x60'}
      - {series: 'rackem_nodes{job="rackem-well",instance="a",state="down"}', values: '0x60'}
      - {series: 'rackem_nodes{job="rackem-well",instance="a",state="ready"}', values: '9x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemNodesDown
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Nodes that are down: 2'
              description: '`rackem nodes` names them. Run `rackem doctor` on any that is powered on.'

  - interval: 1m
    input_series:
      - {series: 'rackem_gpus{job="rackem",instance="a",state="out_of_service"}', values: '30x60'}
      - {series: 'rackem_gpus{job="rackem",instance="a",state="held"}', values: '70x60'}
      - {series: 'rackem_gpus{job="rackem-well",instance="a",state="out_of_service"}', values: '10x60'}
      - {series: 'rackem_gpus{job="rackem-well",instance="a",state="held"}', values: '90x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemCapacityLost
        exp_alerts:
          - exp_labels: {job: rackem, severity: critical}
            exp_annotations:
              summary: 'Over 20% of the GPUs are out of service'
              description: 'Unless this is maintenance, look for a fault of power or the network, or a bad health check.'

  - interval: 1m
    input_series:
      - {series: 'rackem_node_condition{job="rackem",instance="a",node="r1t01",kind="quarantined"}', values: '1x60'}
      - {series: 'rackem_node_condition{job="rackem-well",instance="a",node="r1t01",kind="repair"}', values: '1x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemNodeNeedsPerson
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning, node: r1t01}
            exp_annotations:
              summary: 'Node r1t01 needs a person'
              description: '`rackem nodes` gives the cause. Mend it, and run `rackem node resume`.'

  - interval: 1m
    input_series:
      - {series: 'rackem_nodes_failing_together{job="rackem",instance="a"}', values: '18x60'}
      - {series: 'rackem_nodes_failing_together{job="rackem-well",instance="a"}', values: '0x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemCheckFailsEverywhere
        exp_alerts:
          - exp_labels: {job: rackem, severity: critical}
            exp_annotations:
              summary: 'A check has begun to fail on 18 nodes together'
              description: 'They take no new work, and their jobs go on. `rackem nodes` names the check. Look at its script, and at what the nodes share.'

  - interval: 1m
    input_series:
      - {series: 'rackem_nodes_with_condition{job="rackem",instance="a",kind="no-witnesses"}', values: '2x60'}
      - {series: 'rackem_nodes_with_condition{job="rackem-well",instance="a",kind="no-witnesses"}', values: '0x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemWitnessesUnreachable
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Nodes that cannot reach the witnesses: 2'
              description: 'If one falls silent, its jobs wait for a person. Open UDP port 7403 between the trays.'

  - interval: 1m
    input_series:
      - {series: 'rackem_notifications_total{job="rackem",instance="a",receiver="webhook",result="failed"}', values: '0+1x60'}
      - {series: 'rackem_notifications_total{job="rackem",instance="a",receiver="mail",result="sent"}', values: '0+1x60'}
      - {series: 'rackem_notifications_total{job="rackem-well",instance="a",receiver="mail",result="failed"}', values: '0x54 1x5'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemNotificationsFailing
        exp_alerts:
          - exp_labels: {job: rackem, receiver: webhook, severity: warning}
            exp_annotations:
              summary: 'Notifications by webhook keep failing'
              description: 'The log of the leader has the cause. Each is tried for a day, unless the receiver refuses it.'

  - interval: 1m
    input_series:
      - {series: 'rackem_notify_configured{job="rackem",instance="a",receiver="mail"}', values: '1x60'}
      - {series: 'rackem_notify_configured{job="rackem",instance="b",receiver="mail"}', values: '0x60'}
      - {series: 'rackem_notify_configured{job="rackem-well",instance="a",receiver="mail"}', values: '1x60'}
      - {series: 'rackem_notify_configured{job="rackem-well",instance="a",receiver="webhook"}', values: '0x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemNotifySettingsDiffer
        exp_alerts:
          - exp_labels: {job: rackem, receiver: mail, severity: warning}
            exp_annotations:
              summary: 'Only some controllers can notify by mail'
              description: 'Give every controller.toml the same [notify], and restart the controllers that lacked it.'

  - interval: 1m
    input_series:
      - {series: 'rackem_nodes_unenforced{job="rackem",instance="a"}', values: '2x60'}
      - {series: 'rackem_nodes_unenforced{job="rackem-well",instance="a"}', values: '0x60'}
    alert_rule_test:
      - eval_time: 60m
        alertname: RackemIsolationOff
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Nodes that run jobs with no sandbox: 2'
              description: 'Run their daemons as root, without `unenforced`.'

  - interval: 1m
    input_series:
      - {series: 'rackem_trays_stranded{job="rackem",instance="a"}', values: '30x400'}
      - {series: 'rackem_nodes{job="rackem",instance="a",state="ready"}', values: '144x400'}
      - {series: 'rackem_trays_stranded{job="rackem-well",instance="a"}', values: '16x400'}
      - {series: 'rackem_nodes{job="rackem-well",instance="a",state="ready"}', values: '144x400'}
    alert_rule_test:
      - eval_time: 390m
        alertname: RackemTraysStranded
        exp_alerts:
          - exp_labels: {job: rackem, severity: info}
            exp_annotations:
              summary: 'Over 15% of the trays are stranded'
              description: 'Smaller segments would start more work. `rackem capacity` shows which fit.'

  - interval: 1m
    input_series:
      - {series: 'rackem_trays_convicted{job="rackem",instance="a"}', values: '2x150'}
      - {series: 'rackem_trays_convicted{job="rackem-well",instance="a"}', values: '0x120 1x30'}
    alert_rule_test:
      - eval_time: 150m
        alertname: RackemTraysConvicted
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Trays that were found bad and are still out: 2'
              description: '`rackem nodes` gives the cause of each, and how far its repair is.'

  - interval: 1m
    input_series:
      - {series: 'rackem_blocks_suspect{job="rackem",instance="a"}', values: '1x150'}
      - {series: 'rackem_blocks_suspect{job="rackem-well",instance="a"}', values: '1x100 0x50'}
    alert_rule_test:
      - eval_time: 150m
        alertname: RackemBlockSuspect
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Blocks in which a group check fails and no tray explains that: 1'
              description: 'They still take work. `rackem nodes` marks their trays. Look at the switches and cables, and run `rackem check` again.'

  - interval: 1m
    input_series:
      - {series: 'rackem_trays_under_test{job="rackem",instance="a"}', values: '30x150'}
      - {series: 'rackem_nodes{job="rackem",instance="a",state="ready"}', values: '70x150'}
      - {series: 'rackem_nodes{job="rackem",instance="a",state="suspect"}', values: '30x150'}
      - {series: 'rackem_trays_under_test{job="rackem-well",instance="a"}', values: '10x150'}
      - {series: 'rackem_nodes{job="rackem-well",instance="a",state="ready"}', values: '100x150'}
    alert_rule_test:
      - eval_time: 150m
        alertname: RackemGroupChecksSlow
        exp_alerts:
          - exp_labels: {job: rackem, severity: warning}
            exp_annotations:
              summary: 'Over 20% of the trays have been under test for two hours'
              description: 'Look for a group check that hangs until its `timeout`, or whose `interval` is too short.'
