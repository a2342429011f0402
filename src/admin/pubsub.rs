//! Publishing and subscribing. The server keeps the subscriptions, and the session their number.

use rutile_data::{Events, Message};

use super::help;
use super::prelude::*;
use rutile_commands::Topic::{self, Channel, Pattern, ShardChannel};
use rutile_commands::command::{KeyUse, SessionFn};
use rutile_data::glob;

pub const FAMILY: Family =
    Family { group: "pubsub", categories: Categories::empty(), commands: COMMANDS };

const PUBSUB: Flags = ANYTIME.union(Flags::PUBSUB);
const SHARD_CHANNELS: &[Keys] = &[Keys::all_from(1, KeyUse::NOT_KEY)];

const fn subscription(name: &'static str, arity: i32, run: SessionFn) -> Command {
    Command::new(name, arity, Handler::Effect(run))
        .flags(PUBSUB.union(Flags::NOSCRIPT))
        .differs("Inside MULTI it takes effect after the commit.")
}

const COMMANDS: &[Command] = &[
    subscription("psubscribe", -2, |session, context, args| {
        subscribe(session, context, args, Pattern)
    })
    .flags(GROWS)
    .about("pattern [pattern ...]", "Listens to the channels that match any of the patterns."),
    Command::new(
        "publish",
        3,
        Handler::Publish(|events, context, args| publish(events, context, args, false)),
    )
    .flags(PUBSUB.union(FAST))
    .about("channel message", "Sends a message, and counts its receivers on all front ends.")
    .differs(
        "In a transaction or script it is sent after the commit, and not at all after a rollback.",
    ),
    Command::new("pubsub", -2, Handler::Container)
        .about("", "Describes the subscriptions on all front ends."),
    Command::local("pubsub|channels", -2, |_, context, args| channels(context, args, Channel))
        .flags(PUBSUB)
        .about("[pattern]", "Lists the channels that have subscribers."),
    Command::local("pubsub|help", 2, help).flags(ANYTIME).about("", "Lists the subcommands."),
    Command::local("pubsub|numpat", 2, |_, context, _| {
        Ok(context.state().names(Pattern).len().into())
    })
    .flags(PUBSUB)
    .about("", "Counts the distinct patterns that have subscribers."),
    Command::local("pubsub|numsub", -2, |_, context, args| numsub(context, args, Channel))
        .flags(PUBSUB)
        .about(
            "[channel [channel ...]]",
            "Counts each channel's subscribers, without those of patterns.",
        ),
    Command::local("pubsub|shardchannels", -2, |_, context, args| {
        channels(context, args, ShardChannel)
    })
    .flags(PUBSUB)
    .about("[pattern]", "Lists the shard channels that have subscribers."),
    Command::local("pubsub|shardnumsub", -2, |_, context, args| {
        numsub(context, args, ShardChannel)
    })
    .flags(PUBSUB)
    .about("[shardchannel [shardchannel ...]]", "Counts each shard channel's subscribers."),
    subscription("punsubscribe", -1, |session, context, args| {
        unsubscribe(session, context, args, Pattern)
    })
    .about("[pattern [pattern ...]]", "Stops listening to these patterns, or to all."),
    Command::new(
        "spublish",
        3,
        Handler::Publish(|events, context, args| publish(events, context, args, true)),
    )
    .keys(&[Keys::At(1, KeyUse::NOT_KEY)])
    .flags(PUBSUB.union(FAST))
    .about("shardchannel message", "PUBLISH for shard channels, which no pattern matches."),
    subscription("ssubscribe", -2, |session, context, args| {
        subscribe(session, context, args, ShardChannel)
    })
    .keys(SHARD_CHANNELS)
    .flags(GROWS)
    .about("shardchannel [shardchannel ...]", "Listens to shard channels.")
    .differs("It is allowed inside MULTI, and takes effect after the commit."),
    subscription("subscribe", -2, |session, context, args| {
        subscribe(session, context, args, Channel)
    })
    .flags(GROWS)
    .about("channel [channel ...]", "Listens to channels."),
    subscription("sunsubscribe", -1, |session, context, args| {
        unsubscribe(session, context, args, ShardChannel)
    })
    .keys(SHARD_CHANNELS)
    .about(
        "[shardchannel [shardchannel ...]]",
        "Stops listening to these shard channels, or to all.",
    ),
    subscription("unsubscribe", -1, |session, context, args| {
        unsubscribe(session, context, args, Channel)
    })
    .about("[channel [channel ...]]", "Stops listening to these channels, or to all."),
];

fn publish(
    events: &mut Events,
    context: Context,
    args: &mut Args,
    is_sharded: bool,
) -> Result<Reply> {
    let (channel, payload) = (args.bytes()?.clone(), args.bytes()?.clone());
    let message = Message { is_sharded, slot: None, channel, payload };
    let audience = context.state().audience(&message);
    events.publish(message);
    Ok(audience.into())
}

/// Channels and patterns are counted together, and shard channels apart.
fn confirmation(session: &Session, args: &Args, topic: Topic, name: Option<&Bytes>) -> Vec<Reply> {
    let [channels, patterns, shard_channels] = session.subscriptions.counts.map(u64::from);
    let count = if topic == ShardChannel { shard_channels } else { channels + patterns };
    vec![args.command.into(), name.cloned().into(), count.into()]
}

fn subscribe(
    session: &mut Session,
    context: Context,
    args: &mut Args,
    topic: Topic,
) -> Result<Reply> {
    let names = args.rest();
    if topic == Topic::Pattern {
        names.iter().try_for_each(|name| rutile_commands::args::pattern(name).map(drop))?;
    }
    let pushes = names.iter().map(|name| {
        if context.state().subscribe(session.id, topic, name) {
            session.subscriptions.adjust_count(topic, 1);
        }
        confirmation(session, args, topic, Some(name))
    });
    Ok(Reply::Pushes(pushes.collect()))
}

fn unsubscribe(
    session: &mut Session,
    context: Context,
    args: &mut Args,
    topic: Topic,
) -> Result<Reply> {
    let names = match args.rest() {
        [] => context.state().subscriptions(session.id, topic),
        names => names.to_vec(),
    };
    if names.is_empty() {
        return Ok(Reply::Pushes(vec![confirmation(session, args, topic, None)]));
    }
    let pushes = names.iter().map(|name| {
        if context.state().unsubscribe(session.id, topic, name) {
            session.subscriptions.adjust_count(topic, -1);
        }
        confirmation(session, args, topic, Some(name))
    });
    Ok(Reply::Pushes(pushes.collect()))
}

fn channels(context: Context, args: &mut Args, topic: Topic) -> Result<Reply> {
    let pattern = args.optional().map(rutile_commands::args::pattern).transpose()?;
    if !args.is_empty() {
        return Err(Error::subcommand_arity(args.command));
    }
    let is_asked = |name: &Bytes| pattern.is_none_or(|pattern| glob::matches(pattern, name));
    Ok(Reply::array(context.state().names(topic).into_iter().filter(is_asked)))
}

fn numsub(context: Context, args: &mut Args, topic: Topic) -> Result<Reply> {
    let pair =
        |name: &Bytes| [Reply::from(name.clone()), context.state().subscribers(topic, name).into()];
    Ok(Reply::array(args.rest().iter().flat_map(pair)))
}
