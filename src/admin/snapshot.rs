//! The whole database as an RDB file, on disk or over the connection.

use std::sync::Arc;

use rutile_commands::args::int;
use rutile_commands::session::Muting;
use rutile_data::change_log::{HistoryId, Position};

use super::prelude::*;
use super::replication::MAX_HOST_BYTES;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

pub const ADMIN: Flags = Flags::ADMIN.union(Flags::NOSCRIPT).union(Flags::NO_ASYNC_LOADING);
/// The first version of Valkey whose files can say when a hash's fields expire.
const VALKEY_WITH_FIELD_EXPIRY: u32 = 9;
const NO_STREAM: &str = "The connection closes after the file, unless the client has introduced itself as a [replica](replicas.md#the-protocol). The file holds the users only for a caller who may run ACL LIST.";

const COMMANDS: &[Command] = &[
    Command::new("bgrewriteaof", 1, Handler::Effect(bgrewriteaof)).flags(ADMIN)
        .about("", "Starts to free the space of overwritten and deleted data.")
        .differs("There is no append-only file. The embedded store frees its log and merges all its tables. On TiKV it asks for a [collection](tikv-gc.md), if this front end collects."),
    Command::new("bgsave", -1, Handler::Effect(bgsave)).flags(ADMIN)
        .about("[SCHEDULE]", "Takes a snapshot, and writes it to `dbfilename` in the background."),
    Command::local("lastsave", 1, |_, context, _| Ok(context.state().transfers.saves.lock().last_end.into())).flags(ANYTIME.union(FAST))
        .categories(Categories::ADMIN.union(Categories::DANGEROUS)).tips(&[tip::VARIES])
        .about("", "Tells when this front end last finished a save, in Unix seconds."),
    Command::local("psync", -3, psync).flags(ADMIN.union(Flags::NO_MULTI)).pipeline_barrier()
        .about("replicationid offset", "Sends a replica the stream of commands, after a snapshot if the backlog does not reach back to its offset.")
        .differs(NO_STREAM),
    Command::local("replconf", -1, replconf)
        .flags(ANYTIME.union(Flags::ADMIN).union(Flags::NOSCRIPT).union(Flags::ALLOW_BUSY))
        .about("[option value [option value ...]]", "Introduces a replica, and says how it wants its snapshot."),
    Command::new("save", 1, Handler::Effect(|_, context, _| context.services()?.save(false).map(|()| Reply::OK)))
        .flags(ADMIN.union(Flags::NO_MULTI))
        .about("", "Writes a snapshot to `dbfilename`.")
        .differs("Other clients go on meanwhile. A start loads the file only into a new store, and a file that is not this database's is not replaced; see [backups.md](backups.md)."),
    Command::local("sync", 1, |session, _, _| sync(session, false)).flags(ADMIN.union(Flags::NO_MULTI)).pipeline_barrier()
        .about("", "Sends a snapshot as an RDB file, as `redis-cli --rdb` asks.")
        .differs(NO_STREAM),
];

fn bgrewriteaof(_: &mut Session, context: Context, _: &mut Args) -> Result<Reply> {
    context.state().reclaim_space();
    Ok(Reply::status("Background append only file rewriting started"))
}

fn bgsave(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let _scheduled = args.accept("schedule");
    args.end()?;
    context.services()?.save(true).map(|()| Reply::status("Background saving started"))
}

fn psync(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let (history, next_byte) = (HistoryId::parse(args.bytes()?), args.int()?);
    let offset = u64::try_from(next_byte).ok().and_then(|next| next.checked_sub(1));
    session.snapshot.is_replica |= history.is_some();
    session.snapshot.resumes_at =
        history.zip(offset).map(|(history, offset)| Position { history, offset });
    sync(session, true)
}

fn sync(session: &mut Session, is_psync: bool) -> Result<Reply> {
    let listing = ["acl".into(), "list".into()];
    let may_read_users =
        session.refusal(rutile_commands::table::resolve(&listing)?, &listing).is_none();
    let request = &mut session.snapshot;
    request.may_read_users = may_read_users;
    if request.is_replica && !request.wants_no_stream && !request.only_functions {
        Arc::make_mut(&mut session.attributes).is_replica = true;
    }
    (request.is_asked_for, request.is_psync) = (true, is_psync);
    Err(Error::HangUp)
}

fn replconf(session: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let request = &mut session.snapshot;
    for [option, value] in args.pairs().map_err(|_| Error::SYNTAX)? {
        match &*Word::new(option) {
            b"listening-port" => {
                request.listening_port = int(value)?.try_into().unwrap_or(0);
                request.is_replica = true;
            }
            // INFO lists it among other fields, with commas between them.
            b"ip-address" => {
                let is_plain = value.iter().all(|byte| byte.is_ascii_graphic() && *byte != b',');
                if value.len() > MAX_HOST_BYTES || !is_plain {
                    return Err(Error::other(
                        "REPLCONF ip-address must be an address or a host name",
                    ));
                }
                Arc::make_mut(&mut session.attributes).announced_ip = Bytes::copy_from_slice(value);
            }
            b"capa" if value.eq_ignore_ascii_case(b"psync2") => {
                (request.takes_psync2, request.is_replica) = (true, true);
            }
            b"capa" => request.takes_end_mark |= value.eq_ignore_ascii_case(b"eof"),
            // Only Valkey says this, and Rutile, which reads Valkey's files too.
            b"version" => {
                let major = str::from_utf8(value)
                    .ok()
                    .and_then(|it| it.split_once('.')?.0.parse::<u32>().ok());
                let major = major
                    .ok_or_else(|| Error::quoting("Unrecognized version format: ", value, ""))?;
                request.reads_valkey_files = major >= VALKEY_WITH_FIELD_EXPIRY;
            }
            b"rdb-no-compress" | b"rdb-no-checksum" => {}
            b"rdb-only" => {
                let value = Args::new(args.command, std::slice::from_ref(value)).int_in(0..=1)?;
                request.wants_no_stream = value == 1;
            }
            b"rdb-filter-only" if value.eq_ignore_ascii_case(b"functions") => {
                request.only_functions = true;
            }
            b"rdb-filter-only" => {
                return Err(Error::quoting("Unsupported rdb-filter-only option: ", value, ""));
            }
            b"ack" | b"getack" => {
                if !session.is_muted() {
                    session.muting = Muting::This;
                }
                break;
            }
            _ => return Err(Error::quoting("Unrecognized REPLCONF option: ", option, "")),
        }
    }
    Ok(Reply::OK)
}
