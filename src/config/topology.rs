//! The options for Cluster and Sentinel clients.

use rutile_data::keyspace::Share;

use super::options::{OptionSpec, plain, switch};
use super::values::{Choices, Parsed, choice, name_of, port};

/// The longest name in DNS.
const MAX_NAME_BYTES: usize = 253;

/// What Cluster clients are told to connect to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointType {
    Ip,
    Hostname,
    /// The host that they have asked, with each node's port.
    Unknown,
}

/// An empty text or a port of 0 announces nothing in place of the real one.
#[derive(Clone, Debug)]
pub struct TopologyOptions {
    pub is_cluster: bool,
    pub ip: String,
    pub hostname: String,
    pub port: u16,
    pub tls_port: u16,
    pub bus_port: u16,
    pub endpoint_type: EndpointType,
    pub redirects: bool,
    pub sentinel_name: String,
    /// Not an option: the slots that this front end has in the slot map.
    pub share: Option<Share>,
}

impl Default for TopologyOptions {
    fn default() -> Self {
        Self {
            is_cluster: false,
            ip: String::new(),
            hostname: String::new(),
            port: 0,
            tls_port: 0,
            bus_port: 0,
            endpoint_type: EndpointType::Ip,
            redirects: true,
            sentinel_name: String::new(),
            share: None,
        }
    }
}

const ENDPOINT_TYPES: Choices<EndpointType> = &[
    ("ip", EndpointType::Ip),
    ("hostname", EndpointType::Hostname),
    ("unknown-endpoint", EndpointType::Unknown),
];

/// A name that clients can pick out of a line of words.
fn name(text: &str, punctuation: &str) -> Parsed<String> {
    let is_plain = text.chars().all(|it| it.is_ascii_alphanumeric() || punctuation.contains(it));
    (is_plain && text.len() <= MAX_NAME_BYTES).then(|| text.into()).ok_or_else(|| {
        format!("it takes up to {MAX_NAME_BYTES} letters, digits and characters of `{punctuation}`")
    })
}

pub const OPTIONS: &[OptionSpec] = &[
    switch!("cluster-enabled", topology.is_cluster, "With `yes`, Cluster clients see the front ends as masters, and SCAN, KEYS, DBSIZE and keyspace events cover only this one's slots. See [cluster-clients.md](cluster-clients.md)."),
    plain!("cluster-announce-ip", topology.ip, |text| name(text, ".:-_"), "The address at which Cluster and Sentinel clients are to reach this front end, in place of one from `bind`.").live(),
    plain!("cluster-announce-port", topology.port, port, "The same for `port`. With 0 it is the one listened on.").live(),
    plain!("cluster-announce-tls-port", topology.tls_port, port, "The same for `tls-port`.").live(),
    plain!("cluster-announce-bus-port", topology.bus_port, port, "The port that CLUSTER NODES shows in place of `link-port`. Front ends connect to `link-address`.").live(),
    plain!("cluster-announce-hostname", topology.hostname, |text| name(text, ".-"), "A host name that Cluster clients are told beside the address, as for checking certificates.").live(),
    OptionSpec::new(
        "cluster-preferred-endpoint-type",
        "What Cluster clients are to connect to: `ip`, `hostname`, or with `unknown-endpoint` the host that they have asked.",
        |config| name_of(config.topology.endpoint_type, ENDPOINT_TYPES),
        |config, text| choice(text, ENDPOINT_TYPES).map(|kind| config.topology.endpoint_type = kind),
    )
    .live(),
    switch!("cluster-redirect-stale-clients", topology.redirects, "With `yes`, a Cluster client that has not noticed a new front end gets MOVED for that one's slots. With `no` there is never a MOVED.").live(),
    plain!("sentinel-master-name", topology.sentinel_name, |text| name(text, ".-_:"), "The name under which Sentinel clients ask this front end for the master. With none, it is no Sentinel."),
];
