//! What ROLE and INFO say of replicas. Both read the store, so all front ends say the same.

use rutile_data::change_log;
use rutile_data::{Result, Txn};
use rutile_resp::Reply;

use super::job::BACKLOG;
use crate::observe::InfoSection;
use crate::state::State;

/// ROLE's reply, for a database that follows no master.
pub fn role(txn: &mut Txn) -> Result<Reply> {
    let (log, offset) = change_log::status(txn)?.unwrap_or_default();
    let online = log.replicas(txn.now_ms()).filter(|replica| replica.is_online);
    let replicas = online.map(|replica| {
        let offset = replica.acknowledged.unwrap_or(0);
        Reply::array([replica.ip.clone(), replica.port.to_string(), offset.to_string()])
    });
    Ok(Reply::Array(vec!["master".into(), offset.into(), Reply::array(replicas)]))
}

/// INFO's section. `following` has the fields about the database's own master, if it has one.
pub fn info(state: &State, txn: &mut Txn, following: Option<InfoSection>) -> Result<InfoSection> {
    let (log, offset) = change_log::status(txn)?.unwrap_or_default();
    let (now, options) = (txn.now_ms(), state.config.read().master);
    let is_master = following.is_none();
    let mut fields = following.map_or(vec![("role".into(), "master".into())], |it| it.fields);
    let mut add = |name: &str, value: &dyn ToString| fields.push((name.into(), value.to_string()));
    add("connected_slaves", &log.replicas(now).count());
    if options.required_replicas() > 0 {
        add("min_slaves_good_slaves", &log.good_replicas(now, options.max_lag_seconds));
    }
    for (index, replica) in log.replicas(now).enumerate() {
        let (ip, port, lag) = (&replica.ip, replica.port, replica.lag_seconds(now));
        let phase = if replica.is_online { "online" } else { "send_bulk" };
        let offset = replica.acknowledged.unwrap_or(0);
        add(
            &format!("slave{index}"),
            &format!("ip={ip},port={port},state={phase},offset={offset},lag={lag}"),
        );
    }
    if is_master {
        add(
            "master_replid",
            &if log.is_on() { log.history.to_string() } else { state.run_id.clone() },
        );
        add("master_repl_offset", &offset);
    }
    let has_backlog = log.readers.iter().any(|reader| reader.name == BACKLOG);
    add("repl_backlog_active", &u8::from(has_backlog));
    add("repl_backlog_size", &options.backlog_bytes);
    add("repl_backlog_first_byte_offset", &if log.is_on() { log.start + 1 } else { 0 });
    add("repl_backlog_histlen", &(offset - log.start));
    Ok(InfoSection { title: "Replication", fields })
}
