//! Python's pickle format, protocols 2 to 5, read as data: a call is recorded and never made.
//!
//! candle's reader copies an object at each reference and allocates whatever length a file claims, so a
//! damaged file can exhaust memory. Here objects refer to each other by index, and nothing recurses.

use std::collections::HashMap;
use std::io::{self, BufRead, Read, Take};

use anyhow::{Context, Result, anyhow, bail, ensure};

/// A tensor takes about 150 bytes.
const MOST_BYTES: u64 = 16 << 20;
const MOST_OBJECTS: usize = 4 << 20;

/// An object's index.
pub type Id = usize;

pub enum Object {
    None,
    /// Or a boolean.
    Integer(i64),
    /// Or bytes, which is what Python 2's strings are.
    Text(String),
    /// A tuple or a list.
    Items(Vec<Id>),
    /// Keys and values, alternating.
    Dict(Vec<Id>),
    /// `module.name`.
    Global(String),
    Call {
        function: Id,
        arguments: Id,
    },
    /// Stands for something stored outside the pickle.
    Persistent(Id),
    /// A float, a set or the like, which no tensor depends on.
    Other,
}

pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

impl Pickle {
    /// Leaves `stream` just after the pickle's end.
    pub fn read(stream: impl BufRead) -> Result<Self> {
        let stream = stream.take(MOST_BYTES);
        let mut machine =
            Machine { stream, objects: vec![], stack: vec![], marks: vec![], memo: HashMap::new() };
        match machine.run() {
            Ok(root) => Ok(Self { objects: machine.objects, root }),
            Err(_) if machine.stream.limit() == 0 => {
                bail!("its pickle is damaged, or over {} MB", MOST_BYTES >> 20)
            }
            Err(error) => Err(match error.downcast_ref().map(io::Error::kind) {
                Some(io::ErrorKind::UnexpectedEof) => {
                    anyhow!("it is cut off or damaged: its pickle has no end")
                }
                Some(_) => error,
                None => error.context("its pickle is damaged"),
            }),
        }
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        if let Object::Text(text) = &self.objects[id] { Some(text) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        if let Object::Global(name) = &self.objects[id] { Some(name) } else { None }
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        if let Object::Items(items) = &self.objects[id] { Some(items) } else { None }
    }

    /// An integer that is not negative.
    pub fn count(&self, id: Id) -> Option<usize> {
        if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    /// The members of a dictionary whose keys are text.
    pub fn members(&self, id: Id) -> Option<impl Iterator<Item = (&str, Id)>> {
        let Object::Dict(pairs) = &self.objects[id] else { return None };
        Some(pairs.as_chunks().0.iter().filter_map(|&[key, value]| Some((self.text(key)?, value))))
    }
}

struct Machine<R> {
    stream: Take<R>,
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// The stack's height at each open `MARK`.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: BufRead> Machine<R> {
    fn run(&mut self) -> Result<Id> {
        // Members copied into dictionaries count as objects, since one list can be copied many times.
        let mut copied = 0;
        loop {
            let code = self.number(1)? as u8;
            if code == b'.' {
                return self.pop();
            }
            if !self.rearrange(code)? {
                let object = self.make(code)?;
                copied += if let Object::Dict(members) = &object { members.len() } else { 0 };
                ensure!(self.objects.len() + copied < MOST_OBJECTS, "it has too many objects");
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
    }

    /// Carries out `code` if it is one that makes no object. The names are those of `pickletools`.
    fn rearrange(&mut self, code: u8) -> Result<bool> {
        match code {
            // PROTO, FRAME
            0x80 => _ = self.number(1)?,
            0x95 => _ = self.number(8)?,
            // MARK, POP_MARK, POP, BUILD. The state that BUILD sets is never a tensor of a state dict.
            b'(' => self.marks.push(self.stack.len()),
            b'1' => _ = self.pop_marked()?,
            b'0' | b'b' => _ = self.pop()?,
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' | b'r' | 0x94 => {
                let key = match code {
                    0x94 => self.memo.len() as u64,
                    _ => self.number(if code == b'q' { 1 } else { 4 })?,
                };
                self.memo.insert(key, self.top()?);
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.number(if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).context("it refers to an object that it lacks")?);
            }
            // APPEND, SETITEM, then APPENDS, SETITEMS, ADDITEMS
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let added = match code {
                    b'a' => self.pop_many(1)?,
                    b's' => self.pop_many(2)?,
                    _ => self.pop_marked()?,
                };
                let top = self.top()?;
                if let Object::Items(items) | Object::Dict(items) = &mut self.objects[top] {
                    items.extend(added);
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn make(&mut self, code: u8) -> Result<Object> {
        Ok(match code {
            b'N' => Object::None,
            // NEWTRUE, NEWFALSE, BININT1, BININT2, BININT, LONG1
            0x88 | 0x89 => Object::Integer((code == 0x88).into()),
            b'K' => Object::Integer(self.number(1)? as i64),
            b'M' => Object::Integer(self.number(2)? as i64),
            b'J' => Object::Integer((self.number(4)? as i32).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 8 => Object::Other,
                bytes => {
                    let sign = bytes.last().map_or(0, |&last| i64::from(last.cast_signed() >> 7));
                    Object::Integer(bytes.iter().rfold(sign, |high, &byte| high << 8 | i64::from(byte)))
                }
            },
            // SHORT_BINSTRING, SHORT_BINBYTES, SHORT_BINUNICODE, and their longer forms
            b'U' | b'C' | 0x8c => Object::Text(text(&self.counted(1)?)),
            b'T' | b'B' | b'X' => Object::Text(text(&self.counted(4)?)),
            0x8d | 0x8e | 0x96 => Object::Text(text(&self.counted(8)?)),
            // EMPTY_TUPLE, EMPTY_LIST, TUPLE, TUPLE1 to TUPLE3, EMPTY_DICT
            b')' | b']' => Object::Items(Vec::new()),
            b't' => Object::Items(self.pop_marked()?),
            0x85..=0x87 => Object::Items(self.pop_many(usize::from(code - 0x84))?),
            b'}' => Object::Dict(Vec::new()),
            // GLOBAL, STACK_GLOBAL
            b'c' => Object::Global([self.line()?, self.line()?].join(".")),
            0x93 => {
                let (name, module) = (self.pop()?, self.pop()?);
                match (&self.objects[module], &self.objects[name]) {
                    (Object::Text(module), Object::Text(name)) if module.len() + name.len() < 256 => {
                        Object::Global(format!("{module}.{name}"))
                    }
                    _ => Object::Other,
                }
            }
            // REDUCE, NEWOBJ
            b'R' | 0x81 => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                match &self.objects[function] {
                    Object::Global(name) if name == "collections.OrderedDict" => {
                        Object::Dict(self.first_members(arguments))
                    }
                    _ => Object::Call { function, arguments },
                }
            }
            // BINPERSID
            b'Q' => Object::Persistent(self.pop()?),
            // BINFLOAT, LONG4, EMPTY_SET, FROZENSET, NEWOBJ_EX
            b'G' => self.number(8).map(|_| Object::Other)?,
            0x8b => self.counted(4).map(|_| Object::Other)?,
            0x8f => Object::Other,
            0x91 => self.pop_marked().map(|_| Object::Other)?,
            0x92 => self.pop_many(3).map(|_| Object::Other)?,
            _ => bail!("it has the unknown instruction {code:#04x}"),
        })
    }

    /// Python 2 passes an `OrderedDict` its members as a list of pairs. Python 3 sets them afterwards.
    fn first_members(&self, arguments: Id) -> Vec<Id> {
        let items = |&id: &Id| if let Object::Items(items) = &self.objects[id] { &items[..] } else { &[] };
        let pairs = items(&arguments).first().map_or(&[][..], items);
        pairs.iter().map(items).take_while(|pair| pair.len() == 2).flatten().copied().collect()
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().context("an object is missing")
    }

    fn pop(&mut self) -> Result<Id> {
        self.stack.pop().context("an object is missing")
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        let first = self.stack.len().checked_sub(count).context("an object is missing")?;
        Ok(self.stack.split_off(first))
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let first =
            self.marks.pop().filter(|&first| first <= self.stack.len()).context("a mark is missing")?;
        Ok(self.stack.split_off(first))
    }

    /// Unsigned and little-endian, of `width` bytes.
    fn number(&mut self, width: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.stream.read_exact(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes after their count, which is not trusted with an allocation.
    fn counted(&mut self, width: usize) -> io::Result<Vec<u8>> {
        let (count, mut bytes) = (self.number(width)?, Vec::new());
        self.stream.by_ref().take(count).read_to_end(&mut bytes)?;
        if bytes.len() as u64 == count { Ok(bytes) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    fn line(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.stream.read_until(b'\n', &mut bytes)?;
        bytes.strip_suffix(b"\n").map(text).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
