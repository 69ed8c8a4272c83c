//! The general services interface (GSI) on QP1: which agent gets a MAD, and retries.
//!
//! There is no socket or clock inside: datagrams and the time go in, datagrams and a deadline
//! come out.

pub mod mad;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::link::StationId;
use mad::{Class, Mad, STATUS_UNSUPPORTED, method};

/// The two ends of an exchange, as seen from this adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The other adapter. All have the same addresses, so those do not tell them apart.
    pub station: StationId,
    pub local: IpAddr,
    pub remote: IpAddr,
}

/// A MAD with where it came from or goes to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub route: Route,
    pub mad: Mad,
}

/// A registered user of QP1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Agent(u32);

/// An agent's own name for one of its outstanding requests.
pub type Token = u32;

/// How a request is repeated while no answer comes.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub interval: Duration,
    pub retries: u8,
}

/// What an agent is told.
#[derive(Debug, PartialEq, Eq)]
pub enum Delivery {
    /// A MAD of a class and method that the agent has claimed.
    Unsolicited(Datagram),
    Response(Token, Datagram),
    TimedOut(Token),
}

/// Which way a snooped datagram went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Sent,
    Received,
}

/// A claim was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("method {method:#04x} of management class {:#04x} already has a consumer", class.number)]
pub struct AlreadyClaimed {
    pub class: Class,
    pub method: u8,
}

type Snooper = Box<dyn FnMut(Direction, &Datagram) + Send>;

struct Outstanding {
    datagram: Datagram,
    retry: Retry,
    deadline: Instant,
}

impl Outstanding {
    fn is_answered_by(&self, response: &Datagram) -> bool {
        let Datagram { route, mad } = &self.datagram;
        mad.method != method::SEND
            && mad.transaction == response.mad.transaction
            && mad.class == response.mad.class
            && *route == response.route
    }
}

/// One port's QP1.
#[derive(Default)]
pub struct Gsi {
    agents: u32,
    transactions: u32,
    consumers: BTreeMap<(Class, u8), Agent>,
    outstanding: BTreeMap<(Agent, Token), Outstanding>,
    deadlines: BTreeSet<(Instant, (Agent, Token))>,
    outbox: VecDeque<Datagram>,
    snoopers: Vec<Snooper>,
}

impl Gsi {
    /// Makes the one consumer of `methods` in `class`. A pure client claims no method.
    pub fn register(&mut self, class: Class, methods: &[u8]) -> Result<Agent, AlreadyClaimed> {
        let taken = |method: &&u8| self.consumers.contains_key(&(class, **method));
        if let Some(&method) = methods.iter().find(taken) {
            return Err(AlreadyClaimed { class, method });
        }
        self.agents += 1;
        let agent = Agent(self.agents);
        let claims = methods.iter().map(|&method| ((class, method), agent));
        self.consumers.extend(claims);
        Ok(agent)
    }

    /// Shows `snooper` every datagram from now on. It consumes none.
    pub fn snoop(&mut self, snooper: impl FnMut(Direction, &Datagram) + Send + 'static) {
        self.snoopers.push(Box::new(snooper));
    }

    /// Lets `agent` send at the time `now`.
    pub fn sender(&mut self, agent: Agent, now: Instant) -> Sender<'_> {
        Sender { gsi: self, agent, now }
    }

    /// Finds the one agent, if any, that a datagram from the wire is for.
    pub fn receive(&mut self, datagram: Datagram) -> Option<(Agent, Delivery)> {
        self.show(Direction::Received, &datagram);
        if datagram.mad.is_response() {
            let mut requests = self.outstanding.iter();
            let (&(agent, token), _) = requests.find(|(_, sent)| sent.is_answered_by(&datagram))?;
            self.forget((agent, token));
            return Some((agent, Delivery::Response(token, datagram)));
        }
        let claim = (datagram.mad.class, datagram.mad.method);
        match self.consumers.get(&claim) {
            Some(&agent) => Some((agent, Delivery::Unsolicited(datagram))),
            None => {
                self.decline(datagram);
                None
            }
        }
    }

    /// Spares the sender of an unclaimed query its time-out.
    fn decline(&mut self, mut datagram: Datagram) {
        if matches!(datagram.mad.method, method::GET | method::SET) {
            datagram.mad.method = method::GET_RESPONSE;
            datagram.mad.status = STATUS_UNSUPPORTED.into();
            self.outbox.push_back(datagram);
        }
    }

    /// Repeats the requests that are due, and reports those that have no retry left.
    pub fn expire(&mut self, now: Instant) -> Vec<(Agent, Delivery)> {
        let mut timed_out = Vec::new();
        let due = self.deadlines.iter().take_while(|(deadline, _)| *deadline <= now);
        for (_, key @ (agent, token)) in due.copied().collect::<Vec<_>>() {
            let Outstanding { datagram, retry, .. } = self.forget(key).expect("it has a deadline");
            match retry.retries.checked_sub(1) {
                Some(retries) => {
                    self.sender(agent, now).request(token, datagram, Retry { retries, ..retry })
                }
                None => timed_out.push((agent, Delivery::TimedOut(token))),
            }
        }
        timed_out
    }

    /// When [`expire`](Self::expire) next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    fn remember(&mut self, key: (Agent, Token), datagram: Datagram, retry: Retry, now: Instant) {
        self.forget(key);
        let deadline = now + retry.interval;
        self.deadlines.insert((deadline, key));
        self.outstanding.insert(key, Outstanding { datagram, retry, deadline });
    }

    fn forget(&mut self, key: (Agent, Token)) -> Option<Outstanding> {
        let request = self.outstanding.remove(&key)?;
        self.deadlines.remove(&(request.deadline, key));
        Some(request)
    }

    /// The next datagram for the wire.
    pub fn transmit(&mut self) -> Option<Datagram> {
        let datagram = self.outbox.pop_front()?;
        self.show(Direction::Sent, &datagram);
        Some(datagram)
    }

    fn show(&mut self, direction: Direction, datagram: &Datagram) {
        for snooper in &mut self.snoopers {
            snooper(direction, datagram);
        }
    }
}

/// One agent's way onto the wire, at one moment.
pub struct Sender<'a> {
    gsi: &'a mut Gsi,
    agent: Agent,
    now: Instant,
}

impl Sender<'_> {
    pub fn now(&self) -> Instant {
        self.now
    }

    /// A new transaction ID. Its high half names the agent, so no two agents share one.
    pub fn transaction(&mut self) -> u64 {
        self.gsi.transactions = self.gsi.transactions.wrapping_add(1);
        u64::from(self.agent.0) << u32::BITS | u64::from(self.gsi.transactions)
    }

    /// Sends once.
    pub fn send(&mut self, datagram: Datagram) {
        self.gsi.outbox.push_back(datagram);
    }

    /// Sends until a response comes, the agent cancels `token`, or the retries run out.
    pub fn request(&mut self, token: Token, datagram: Datagram, retry: Retry) {
        self.send(datagram.clone());
        self.gsi.remember((self.agent, token), datagram, retry, self.now);
    }

    /// Waits `interval` from now, and between the retries that are left.
    pub fn slow_down(&mut self, token: Token, interval: Duration) {
        let key = (self.agent, token);
        if let Some(Outstanding { datagram, retry, .. }) = self.gsi.forget(key) {
            self.gsi.remember(key, datagram, Retry { interval, ..retry }, self.now);
        }
    }

    pub fn cancel(&mut self, token: Token) {
        self.gsi.forget((self.agent, token));
    }
}
