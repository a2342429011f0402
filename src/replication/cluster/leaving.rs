//! Drops a shard that has left the cluster, once its keys have arrived from their new masters.
//!
//! A master that has given its last slot away ends its stream without deleting the keys. But one that
//! was lost with its data is replaced in just the same way, and then the only copy of its keys is here.

use foldhash::HashMap;
use rutile_data::replication::ReplicationState;
use rutile_data::shards::{Cluster, Node};

use super::{Target, change, count_keys, discovery};
use crate::replication::fence::Fence;
use crate::replication::{Result, session};

#[derive(Default)]
pub struct Departures {
    /// By node id, the offset that a master had when it was found to own slots of a shard that has left.
    goals: HashMap<String, u64>,
}

impl Departures {
    /// Drops at most one shard. It stops the following if that would discard over half of its keys.
    pub fn settle(
        &mut self,
        fence: &Fence,
        replication: &ReplicationState,
        cluster: Cluster,
        masters: &[Node],
    ) -> Result<Cluster> {
        let Some((leaver, heirs)) = cluster.leaver(masters) else {
            self.goals.clear();
            return Ok(cluster);
        };
        for heir in &heirs {
            let goal = self.goals.get(&heir.node_id).copied();
            let goal = goal.or_else(|| discovery::offset(fence, replication, heir));
            self.goals.extend(goal.map(|goal| (heir.node_id.clone(), goal)));
            if heir.has_steps() || goal.is_none_or(|goal| heir.position.offset < goal) {
                return Ok(cluster);
            }
        }
        if leaver.has_steps() {
            return Ok(cluster);
        }
        self.goals.clear();
        let shown = count_keys(fence, leaver.count_shown())?;
        let counts = heirs.iter().map(|heir| count_keys(fence, heir.count_aside(leaver)));
        let arrived = counts.sum::<Result<u64>>()?;
        if arrived.saturating_mul(2) < shown && !replication.may_replace {
            return Err(session::keep_data(&format!(
                "{}:{} has left with {shown} keys, and the new masters of its slots have {arrived}",
                leaver.host, leaver.port
            )));
        }
        let target = Target::of(leaver);
        change(fence, move |_, cluster| {
            cluster.shards.iter_mut().filter(|it| target.is(it)).for_each(|it| it.retire());
            Ok(())
        })
    }
}
