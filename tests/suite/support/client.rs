//! A blocking client on which every wait has a deadline, so a hung server fails a test instead
//! of hanging the suite.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::reply::Reply;
use super::{patience, wait_for};

pub type Command = Vec<Vec<u8>>;

/// JavaScript and Lua clients hold a cursor in a double.
const CURSOR_LIMIT: i64 = 1 << 53;
/// Far more than any test's data needs, so reaching it means that the cursor goes in circles.
const MOST_PAGES: usize = 100_000;

/// Splits a line at spaces, for commands that need no quoting.
pub fn words(line: &str) -> Command {
    line.split(' ').map(Vec::from).collect()
}

pub fn encode(commands: &[Command]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for command in commands {
        bytes.extend_from_slice(format!("*{}\r\n", command.len()).as_bytes());
        for word in command {
            bytes.extend_from_slice(format!("${}\r\n", word.len()).as_bytes());
            bytes.extend_from_slice(word);
            bytes.extend_from_slice(b"\r\n");
        }
    }
    bytes
}

pub struct Client {
    socket: BufReader<TcpStream>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Result<Client> {
        let socket = TcpStream::connect_timeout(&address, patience())
            .with_context(|| format!("connecting to {address}"))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(patience()))?;
        socket.set_write_timeout(Some(patience()))?;
        Ok(Client { socket: BufReader::with_capacity(64 * 1024, socket) })
    }

    pub fn send_raw(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket.get_mut().write_all(bytes).context("sending")
    }

    /// Keeps the system from growing the socket's buffer, which would hide what the server holds back.
    pub fn fix_receive_buffer(&self) -> Result<()> {
        Ok(socket2::SockRef::from(self.socket.get_ref()).set_recv_buffer_size(1 << 20)?)
    }

    pub fn send(&mut self, commands: &[Command]) -> Result<()> {
        self.send_raw(&encode(commands))
    }

    /// The next reply, or `None` if the server closed the connection between two replies.
    pub fn read_or_close(&mut self) -> Result<Option<Reply>> {
        match self.socket.fill_buf() {
            Ok([]) => Ok(None),
            Ok(_) => Reply::read(&mut self.socket).map(Some),
            // A server that closes with input unread resets the connection.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("no reply in {:?}", patience())
            }
            Err(error) => Err(error.into()),
        }
    }

    pub fn read(&mut self) -> Result<Reply> {
        self.read_or_close()?.context("the server closed the connection")
    }

    /// Whether the server has sent something, or has closed. It does not wait.
    pub fn has_input(&mut self) -> Result<bool> {
        self.socket.get_ref().set_nonblocking(true)?;
        let is_quiet = self.socket.fill_buf().is_err_and(|e| e.kind() == ErrorKind::WouldBlock);
        self.socket.get_ref().set_nonblocking(false)?;
        Ok(!is_quiet)
    }

    /// Waits until CLIENT LIST shows `field`, such as `cmd=eval`, for the client with this id.
    pub fn wait_for_client(&mut self, id: i64, field: &str) -> Result<()> {
        wait_for(field, || {
            let line = self.run(&format!("CLIENT LIST ID {id}"))?;
            Ok(str::from_utf8(line.bytes()?)?.split(' ').any(|it| it == field).then_some(()))
        })
    }

    /// Waits longer for replies than usual, for a request that is a great deal of work.
    pub fn allow(&mut self, time: Duration) -> Result<()> {
        Ok(self.socket.get_ref().set_read_timeout(Some(time))?)
    }

    /// A number from one of INFO's sections that need no data.
    pub fn info(&mut self, field: &str) -> Result<u64> {
        self.info_in("clients storage", field)
    }

    pub fn info_in(&mut self, sections: &str, field: &str) -> Result<u64> {
        let reply = self.run(&format!("INFO {sections}"))?;
        let value = str::from_utf8(reply.bytes()?)?
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        Ok(value.with_context(|| format!("INFO has no {field}"))?.parse()?)
    }

    /// Writes every command before it reads any reply.
    pub fn pipeline(&mut self, commands: &[Command]) -> Result<Vec<Reply>> {
        self.send(commands)?;
        commands.iter().map(|_| self.read()).collect()
    }

    pub fn call(&mut self, command: Command) -> Result<Reply> {
        self.send(&[command])?;
        self.read()
    }

    /// Runs a line that must not fail.
    pub fn run(&mut self, line: &str) -> Result<Reply> {
        let reply = self.call(words(line))?;
        ensure!(!reply.is_error(), "{line}: {reply}");
        Ok(reply)
    }

    /// Sends `commands` between MULTI and EXEC, and returns EXEC's reply.
    pub fn transaction(&mut self, commands: &[Command]) -> Result<Reply> {
        self.send(&[&[words("MULTI")], commands, &[words("EXEC")]].concat())?;
        for _ in 0..=commands.len() {
            self.read()?;
        }
        self.read()
    }

    /// Follows a cursor from 0 back to 0 and returns all that the pages held, or the first error
    /// reply. `after_page` runs between two calls.
    pub fn walk(
        &mut self,
        mut command: impl FnMut(&[u8]) -> Result<Command>,
        mut after_page: impl FnMut(&mut Client, &[Reply]) -> Result<()>,
    ) -> Result<Reply> {
        let mut found = Vec::new();
        let mut cursor = b"0".to_vec();
        for _ in 0..MOST_PAGES {
            let reply = self.call(command(&cursor)?)?;
            if reply.is_error() {
                return Ok(reply);
            }
            let [next @ Reply::Bulk(digits), Reply::Array(page)] = reply.items()? else {
                bail!("expected a cursor and a page, got {reply}");
            };
            ensure!((0..CURSOR_LIMIT).contains(&next.integer()?), "cursor {next} is out of range");
            after_page(self, page)?;
            found.extend_from_slice(page);
            if digits == b"0" {
                return Ok(Reply::Array(found));
            }
            cursor.clone_from(digits);
        }
        bail!("the cursor did not return to 0 in {MOST_PAGES} pages")
    }

    /// Closes the sending half only.
    pub fn finish_sending(&mut self) -> Result<()> {
        Ok(self.socket.get_ref().shutdown(Shutdown::Write)?)
    }
}
