//! A configuration with the keys that came with level 3 for limits on jobs.

pub const CONFIG: &str = "
    limits.gpus = 64
    users.ada.gpus = 8
    partitions.p = { whole_nodes = true, max_time = '4h', accounts = 'a', users = 'ada' }
    partitions.q.closed = true
    budgets.a = { max_gpus = 32, max_min_runtime = '30d' }
    rules = [{ when = { user = 'ada', time = '1h-' }, action = 'warn', message = 'That is long.' }]";
