//! How much memory a run may use for its image cache.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Under `ulimit -v` or `ulimit -d`, this much of the limit is left to the network, thread stacks and malloc's arenas.
const RESERVED_ADDRESS_SPACE: u64 = 1 << 30;

/// The bytes of decoded images that a run caches by default: a quarter of the lowest memory limit on this process.
/// The limits are physical memory, those of its cgroup and that group's ancestors, and its resource limits.
pub fn default_cache_bytes() -> usize {
    let address_space = get_resource_limit().map(|limit| limit.saturating_sub(RESERVED_ADDRESS_SPACE));
    (get_memory_limit().into_iter().chain(address_space).min().unwrap_or(0) / 4) as usize
}

fn get_memory_limit() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
    Some(cgroup.map_or(system.total_memory(), |limits| limits.total_memory))
}

fn get_resource_limit() -> Option<u64> {
    cfg_select! {
        unix => [rlimit::Resource::AS, rlimit::Resource::DATA].iter().filter_map(|resource| resource.get_soft().ok()).min(),
        _ => None,
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_resource_limit_lowers_the_cache_size() {
        let (soft, hard) = rlimit::Resource::DATA.get().unwrap();
        // Other tests share the process, and fit within this.
        let limit = get_memory_limit().into_iter().chain(get_resource_limit()).min().unwrap();
        rlimit::Resource::DATA.set(limit, hard).unwrap();
        let cache_bytes = default_cache_bytes() as u64;
        rlimit::Resource::DATA.set(soft, hard).unwrap();
        assert_eq!(cache_bytes, (limit - (1 << 30)) / 4);
    }
}
