//! Commands and categories of Redis 8 and Valkey 9 that Rutile lacks.
//!
//! Rules may name them, so that a team's users carry over. Such a rule is stored like any other,
//! and takes effect in the release that adds the command.

const COMMANDS: &str = "client|import-source cluster clusterscan commandlog failover \
    module sentinel \
    trimslots vadd vcard vdim vemb vgetattr vinfo vismember vlinks vrandmember vrange vrem vsetattr \
    vsim";
const CATEGORIES: &str = "@cms @cuckoo @search @tdigest @timeseries @topk";
/// What the commands of the modules that come with Redis 8 start with.
const MODULES: &str = "cf. cms. ft. tdigest. topk. ts.";

/// `name` is in lower case, as it follows a rule's sign.
pub fn is_known(name: &[u8]) -> bool {
    let command = name.split(|byte| *byte == b'|').next().unwrap_or_default();
    let mut names = COMMANDS.split(' ').chain(CATEGORIES.split(' ')).map(str::as_bytes);
    names.any(|own| own == name || own == command)
        || MODULES.split(' ').any(|module| name.starts_with(module.as_bytes()))
}
