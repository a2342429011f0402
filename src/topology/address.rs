//! The id and the address under which clients are told of this front end.

use std::net::IpAddr;

use anyhow::{Context, ensure};
use rutile_data::membership::Endpoint;
use sha2::{Digest, Sha256};

use crate::Config;
use crate::cluster::peers::ip_towards_pd;

/// Redis's node ids have 40 hexadecimal digits.
const ID_BYTES: usize = 20;

/// Of the addresses that are listened on, the one that other machines most likely reach.
pub fn own_ip(config: &Config, bound: &[IpAddr]) -> anyhow::Result<IpAddr> {
    let first = *bound.first().context(
        "`cluster-enabled` and `sentinel-master-name` need a `port` or a `tls-port` to tell clients of",
    )?;
    let specific = bound.iter().find(|ip| !ip.is_loopback() && !ip.is_unspecified());
    let wildcard = bound.iter().find(|ip| ip.is_unspecified());
    let (None, Some(&wildcard)) = (specific, wildcard) else {
        return Ok(*specific.unwrap_or(&first));
    };
    let routed = ip_towards_pd(config, wildcard);
    // The embedded store's only front end tells each client the address that it has connected to.
    ensure!(
        routed.is_some() || config.pd.is_empty() || !config.topology.ip.is_empty(),
        "cannot tell at which address clients reach this front end: set `cluster-announce-ip`"
    );
    Ok(routed.unwrap_or(wildcard))
}

/// It follows from where the front end listens, so it outlasts a restart without being stored.
pub fn node_id(config: &Config, ip: IpAddr) -> String {
    let Config { namespace, link_address, port, tls, topology, .. } = config;
    let place = format!("{namespace} {link_address} {ip} {port} {}", tls.port);
    // Containers on different machines can have the same address of their own.
    let announced = format!("{} {} {}", topology.ip, topology.port, topology.tls_port);
    let digest = Sha256::new().chain_update(place).chain_update(announced).finalize();
    data_encoding::HEXLOWER.encode(&digest[..ID_BYTES])
}

pub fn endpoint(config: &Config, id: String, ip: IpAddr, link_port: u16) -> Endpoint {
    let given = &config.topology;
    let or = |announced, real| if announced == 0 { real } else { announced };
    // A server that has only TLS takes `cluster-announce-port` for that.
    let (port, tls_port) = match config.port {
        0 => (0, or(given.tls_port, or(given.port, config.tls.port))),
        port => (or(given.port, port), or(given.tls_port, config.tls.port)),
    };
    Endpoint {
        id,
        ip: if given.ip.is_empty() { ip.to_string() } else { given.ip.clone() },
        hostname: given.hostname.clone(),
        port,
        tls_port,
        bus_port: or(given.bus_port, link_port),
        is_cluster: given.is_cluster,
        sentinel_name: given.sentinel_name.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(options: &[&str], bound: &[&str]) -> anyhow::Result<String> {
        let bound: Vec<IpAddr> = bound.iter().map(|ip| ip.parse().unwrap()).collect();
        Ok(own_ip(&Config::from_args(options).unwrap(), &bound)?.to_string())
    }

    #[test]
    fn the_address_is_one_that_others_can_reach() {
        let pd = ["--pd", "127.0.0.1:2379"];
        assert_eq!(chosen(&pd, &["127.0.0.1", "::1"]).unwrap(), "127.0.0.1");
        assert_eq!(chosen(&pd, &["127.0.0.1", "10.1.2.3"]).unwrap(), "10.1.2.3");
        assert_eq!(chosen(&pd, &["0.0.0.0"]).unwrap(), "127.0.0.1");
        assert!(chosen(&pd, &[]).unwrap_err().to_string().contains("need a `port`"));
        // An IPv4 socket has no route to an IPv6 address.
        let refusal = chosen(&["--pd", "[::1]:2379"], &["0.0.0.0"]).unwrap_err();
        assert!(refusal.to_string().contains("set `cluster-announce-ip`"));
        chosen(&["--pd", "[::1]:2379", "--cluster-announce-ip", "db1"], &["0.0.0.0"]).unwrap();
    }

    #[test]
    fn the_announced_port_is_for_tls_where_there_is_no_other() {
        let ports = |line: &str| {
            let config = Config::from_args(line.split(' ')).unwrap();
            let endpoint = endpoint(&config, String::new(), [127, 0, 0, 1].into(), 0);
            (endpoint.port, endpoint.tls_port)
        };
        assert_eq!(ports("--port 1 --tls-port 2 --cluster-announce-port 3"), (3, 2));
        assert_eq!(ports("--port 0 --tls-port 2 --cluster-announce-port 3"), (0, 3));
        assert_eq!(ports("--port 1 --tls-port 2 --cluster-announce-tls-port 4"), (1, 4));
    }
}
