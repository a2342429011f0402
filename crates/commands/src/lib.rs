//! Redis's commands: one table entry and one synchronous function each.
//!
//! A handler sees a transaction and its client's session, and no socket or back end. So the same
//! function serves a plain call and MULTI, and can run again after a conflict. It validates before
//! it changes anything, since an error reply undoes nothing.

pub mod acl;
mod args;
mod awaited;
mod call;
mod command;
mod describe;
pub mod diagnostics;
mod error;
mod families;
mod geohash;
mod host;
#[doc(hidden)]
pub mod hyperloglog;
mod intake;
mod keys;
mod long_double;
mod observe;
mod reference;
mod relay;
mod replay;
mod score;
pub mod scripting;
mod secrets;
mod session;
mod syntax;
mod table;
mod transfers;

pub use awaited::{Awaited, Sighting};
pub use call::Call;
pub use command::{Command, Flags, Handler};
pub use error::{Error, Result, Wait};
pub use families::following::staleness;
pub use glob::matches as glob_matches;
pub use host::{
    ClientView, Clients, Gate, Host, InfoSection, PubSub, REDIS_VERSION, Relayed, Replica,
    ReplicaOptions, Topic,
};
pub use intake::{Intake, Unit};
pub use observe::{count_refusal, note_control};
#[doc(hidden)]
pub use reference::reference;
pub use relay::obey;
pub use replay::Replay;
use rutile_types::glob;
pub use session::{Labels, Session};
pub use table::{Invocation, numbered_commands};
pub use transfers::{Migration, Shutdown, SnapshotRequest, Transfers};
