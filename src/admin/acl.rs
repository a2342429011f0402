//! Logging in, and the commands about users.

use super::help;
use super::prelude::*;
use super::server::ADMIN;
use rutile_commands::acl::{DEFAULT_USER, Selector, User, category_named, stored};
use rutile_commands::command::DataFn;
use rutile_commands::table;

pub const FAMILY: Family =
    Family { group: "server", categories: Categories::empty(), commands: COMMANDS };

const ANYONE: Flags = ANYTIME.union(Flags::NOSCRIPT);
const EVERYWHERE: &[&str] = &[tip::ALL_NODES, tip::ALL_SUCCEEDED];
const MAX_PASSWORD_BITS: i64 = 4096;

const fn reads(name: &'static str, arity: i32, run: DataFn) -> Command {
    Command::new(name, arity, Handler::Read(run)).flags(ADMIN)
}

const fn changes(name: &'static str, arity: i32, run: DataFn) -> Command {
    Command::new(name, arity, Handler::Write(run)).flags(ADMIN).pipeline_barrier()
}

const COMMANDS: &[Command] = &[
    Command::new("acl", -2, Handler::Container).about("", "Describes and changes users."),
    Command::local("acl|cat", -2, cat).flags(ANYONE).about("[category]", "Lists the categories, or the commands in one."),
    changes("acl|deluser", -3, deluser).tips(EVERYWHERE).about("username [username ...]", "Deletes users, and closes their connections."),
    reads("acl|dryrun", -4, dryrun).about("username command [arg [arg ...]]", "Tells whether a user may run a command."),
    Command::local("acl|genpass", -2, genpass).flags(ANYONE).about("[bits]", "Makes a random password."),
    reads("acl|getuser", 3, getuser).about("username", "Describes a user."),
    Command::local("acl|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    reads("acl|list", 2, |call, _| Ok(Reply::array(lines(call)?))).about("", "Gives each user's rules."),
    changes("acl|load", 2, load).about("", "Replaces all users with those in `aclfile`.").differs("A file that does not define the default user leaves it as it is, but for passwords added beside `requirepass`."),
    Command::new("acl|log", -2, Handler::Effect(log)).flags(ADMIN).about("[count | RESET]", "Lists or forgets this front end's latest refusals."),
    changes("acl|save", 2, save).tips(EVERYWHERE).about("", "Writes all users to `aclfile`."),
    changes("acl|setuser", -3, setuser)
        .tips(EVERYWHERE)
        .about("username [rule [rule ...]]", "Creates or changes a user.")
        .differs("The user is stored with the data, for all front ends. Inside MULTI it holds after EXEC."),
    reads("acl|users", 2, |call, _| Ok(Reply::array(stored::all(call.txn)?.into_keys()))).about("", "Lists the users."),
    Command::local("acl|whoami", 2, |session, _, _| Ok(session.attributes.user_name().into())).flags(ANYONE).about("", "Tells the connection's user."),
];

pub fn auth(session: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    match args.rest() {
        [_] if context.shared.access.needs_no_password() => Err(Error::other(
            "AUTH <password> called without any password configured for the default user. Are you \
             sure your configuration is correct?",
        )),
        [password] => session.log_in(&context.shared.access, &DEFAULT_USER, password),
        [name, password] => session.log_in(&context.shared.access, name, password),
        _ => Err(Error::SYNTAX),
    }?;
    Ok(Reply::OK)
}

fn at_most_one<'a>(args: &mut Args<'a>) -> Result<Option<&'a Bytes>> {
    if args.len() > 1 { Err(Error::subcommand_arity(args.command)) } else { Ok(args.optional()) }
}

fn cat(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let Some(name) = at_most_one(args)? else {
        return Ok(Reply::array(
            Categories::all().iter_names().map(|(name, _)| name.to_lowercase()),
        ));
    };
    let category =
        category_named(name).ok_or_else(|| Error::quoting("Unknown category '", name, "'"))?;
    let members = table::commands().filter(|command| command.all_categories().contains(category));
    Ok(Reply::array(members.map(|command| command.name)))
}

fn genpass(_: &mut Session, _: Context, args: &mut Args) -> Result<Reply> {
    let bits = at_most_one(args)?.map_or(Ok(256), |bits| rutile_commands::args::int(bits))?;
    if !(1..=MAX_PASSWORD_BITS).contains(&bits) {
        return Err(Error::other(format_args!(
            "ACL GENPASS argument must be the number of bits for the output password, a positive \
             number up to {MAX_PASSWORD_BITS}"
        )));
    }
    let digit = |_| char::from(b"0123456789abcdef"[rand::random_range(0..16)]);
    Ok((0..(bits + 3) / 4).map(digit).collect::<String>().into())
}

fn log(_: &mut Session, context: Context, args: &mut Args) -> Result<Reply> {
    let count = match at_most_one(args)? {
        None => 10,
        Some(word) if word.eq_ignore_ascii_case(b"reset") => {
            context.state().acl_log.clear();
            return Ok(Reply::OK);
        }
        Some(count) => rutile_commands::args::int(count)?.max(0) as usize,
    };
    Ok(context.state().acl_log.latest(count, context.state().clock.now().as_millis() as u64))
}

fn setuser(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let name = args.bytes()?;
    stored::check_name(name)?;
    let all_channels = call.context.state().grants_all_channels();
    let user = match stored::get(call.txn, name)? {
        Some(user) => User { all_channels, ..user },
        None => stored::check_room(call.txn).map(|()| User::new(all_channels))?,
    };
    let rules = args.rest();
    let user = user.with(rules.iter().map(|rule| &rule[..]))?;
    stored::change(call.txn, name, &user)?;
    call.session.removed_password |= *name == DEFAULT_USER
        && user.needs_no_password
        && rules.iter().any(|rule| rule.eq_ignore_ascii_case(b"nopass"));
    call.session.changed_users = true;
    Ok(Reply::OK)
}

fn deluser(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (names, mut deleted) = (args.rest(), 0);
    if names.contains(&DEFAULT_USER) {
        return Err(Error::other("The 'default' user cannot be removed"));
    }
    for name in names {
        deleted += u64::from(stored::remove(call.txn, name)?);
    }
    call.session.changed_users = true;
    Ok(deleted.into())
}

fn permissions(selector: &Selector) -> Vec<(&'static str, Reply)> {
    let joined = |rules: Vec<Vec<u8>>| Reply::Bulk(rules.join(&b' ').into());
    let mut permissions = vec![
        ("commands", joined(selector.command_rules())),
        ("keys", joined(selector.key_rules())),
        ("channels", joined(selector.channel_rules())),
    ];
    permissions.extend(selector.database_rule().map(|rule| ("databases", rule.into())));
    permissions
}

fn getuser(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let Some(user) = stored::get(call.txn, args.bytes()?)? else { return Ok(Reply::Null) };
    let login = [
        ("flags", Reply::Set(user.flags().into_iter().map(Reply::from).collect())),
        ("passwords", Reply::array(user.password_hashes.clone())),
    ];
    let others =
        Reply::array(user.selectors[1..].iter().map(|other| Reply::map(permissions(other))));
    Ok(Reply::map(
        login.into_iter().chain(permissions(&user.selectors[0])).chain([("selectors", others)]),
    ))
}

fn dryrun(call: &mut Call, args: &mut Args) -> Result<Reply> {
    let (name, words) = (args.bytes()?, args.rest());
    let user = stored::get(call.txn, name)?
        .ok_or_else(|| Error::quoting("User '", name, "' not found"))?;
    let command =
        table::resolve(words).map_err(|_| Error::quoting("Command '", &words[0], "' not found"))?;
    if !command.accepts_word_count(words.len()) {
        return Err(Error::arity(command.name));
    }
    let refusal = user
        .check(command, words, Some(call.session.db))
        .err()
        .filter(|_| !command.flags.contains(Flags::NO_AUTH));
    Ok(refusal.map_or(Reply::OK, |refusal| Reply::Bulk(refusal.text(name, true).into())))
}

fn lines(call: &mut Call) -> Result<Vec<Bytes>> {
    let line =
        |(name, user): (Bytes, User)| [b"user ", &name[..], b" ", &user.describe()].concat().into();
    Ok(stored::all(call.txn)?.into_iter().map(line).collect())
}

fn load(call: &mut Call, _: &mut Args) -> Result<Reply> {
    let given = call.context.state().read_users_file()?;
    given.adopt(call.txn)?;
    call.session.removed_password |= given.opens_default_user();
    call.session.changed_users = true;
    Ok(Reply::OK)
}

fn save(call: &mut Call, _: &mut Args) -> Result<Reply> {
    let text: Vec<u8> = lines(call)?.iter().flat_map(|line| [line, &b"\n"[..]].concat()).collect();
    call.context.state().write_users_file(&text)?;
    Ok(Reply::OK)
}
