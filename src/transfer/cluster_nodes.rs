//! Reads the reply to CLUSTER NODES, which unlike CLUSTER SLOTS also names masters without slots.

use rutile_data::shards::{Node, SlotSet};
use rutile_data::{SLOTS, Slot};

/// What one node knows of its cluster.
#[derive(Default)]
pub struct ClusterView {
    pub masters: Vec<Node>,
    /// All nodes, replicas too.
    pub nodes: Vec<Node>,
    /// The id of the node that was asked.
    pub own_id: String,
}

impl ClusterView {
    /// `asked_host` stands in for the node's own address, which a lone one does not know.
    pub fn parse(text: &str, asked_host: &str) -> Option<Self> {
        let mut view = Self::default();
        for line in text.lines().filter(|line| !line.is_empty()) {
            let words = Vec::from_iter(line.split_ascii_whitespace());
            let [id, address, flags, _master, _ping, _pong, epoch, link, slots @ ..] = &words[..]
            else {
                return None;
            };
            let has = |flag| flags.split(',').any(|own| own == flag);
            let (host, port) = address.split(['@', ',']).next()?.rsplit_once(':')?;
            // What is in brackets is a slot that is being migrated.
            let slots = slots.iter().filter(|word| !word.starts_with('['));
            let node = Node {
                id: (*id).into(),
                host: if host.is_empty() && has("myself") { asked_host } else { host }.into(),
                port: port.parse().ok()?,
                epoch: epoch.parse().ok()?,
                slots: slots.map(|word| slot_range(word)).collect::<Option<SlotSet>>()?,
                is_down: *link != "connected" || ["fail", "fail?", "noaddr"].into_iter().any(has),
            };
            if has("myself") {
                view.own_id.clone_from(&node.id);
            }
            if has("master") && !has("handshake") {
                view.masters.push(node.clone());
            }
            view.nodes.push(node);
        }
        Some(view)
    }

    pub fn has_slots(&self) -> bool {
        self.masters.iter().any(|master| !master.slots.is_empty())
    }
}

fn slot_range(word: &str) -> Option<std::ops::RangeInclusive<Slot>> {
    let (first, last) = word.split_once('-').unwrap_or((word, word));
    let (first, last) = (first.parse().ok()?, last.parse().ok()?);
    (first <= last && last < SLOTS).then_some(first..=last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masters_are_told_from_other_nodes() {
        let text = "a :7000@17000,,tls-port=0 myself,master - 0 0 3 connected 0-9 12 [13-<-b]\n\
                    b ::1:7001@17001,name master,fail - 0 0 1 disconnected 13\n\
                    c ::1:7002@17002 master - 0 0 0 connected\n\
                    d ::1:7003@17003 master,fail - 0 0 2 disconnected\n\
                    e ::1:7004@17004 slave a 0 0 3 connected\n";
        let view = ClusterView::parse(text, "seed").unwrap();
        let active = view.masters.iter().filter(|master| master.is_active());
        let masters = active.map(|it| (&*it.id, &*it.host, it.port, it.slots.len()));
        assert!(masters.eq([
            ("a", "seed", 7000, 11),
            ("b", "::1", 7001, 1),
            ("c", "::1", 7002, 0)
        ]));
        assert_eq!((&*view.own_id, view.nodes.len()), ("a", 5));
        for bad in ["a b", "a h:1 master - 0 0 1 connected 16384", "a h master - 0 0 1 connected"] {
            assert!(ClusterView::parse(bad, "seed").is_none(), "{bad}");
        }
    }
}
