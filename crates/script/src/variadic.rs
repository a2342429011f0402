//! Calls from Lua with thousands of arguments or results.
//!
//! mlua can refer to fewer than 8,000 values at a time, and needs room on Lua's stack besides. So a
//! wrapper in `c/helpers.c` passes many values as three: [`PACKED`], their number, and a table.

use mlua::{Function, LightUserData, Lua, MultiValue, Result, Table, Value};

/// Scripts cannot get hold of this value.
pub const PACKED: Value = Value::LightUserData(LightUserData(std::ptr::without_provenance_mut(1)));

/// Lua gives a C function 8,000 places on the stack, and the table of results takes one.
const MAX_RESULTS: usize = 7999;
/// The most results that are returned one by one.
const FEW_RESULTS: usize = 256;

/// Makes a function that calls `holder[1]` with `first`, if there is one, and its own arguments.
/// It packs more than `few` arguments, and spreads packed results.
pub fn wrap(lua: &Lua, holder: &Table, few: usize, first: Option<i64>) -> Result<Function> {
    let helpers: Table = lua.globals().raw_get("os")?;
    helpers.raw_get::<Function>("variadic")?.call((holder, few, first))
}

/// Visits arguments in order, whether they are packed or not.
pub fn for_each(arguments: MultiValue, mut visit: impl FnMut(Value) -> Result<()>) -> Result<()> {
    match (arguments.front(), arguments.get(1), arguments.get(2)) {
        (Some(mark), Some(Value::Integer(count)), Some(Value::Table(table))) if *mark == PACKED => {
            (1..=*count).try_for_each(|index| visit(table.raw_get(index)?))
        }
        _ => arguments.into_iter().try_for_each(visit),
    }
}

/// The results of a wrapped function, as they are gathered.
pub struct Results<'a> {
    lua: &'a Lua,
    /// The earlier results, once there are many, and their number.
    packed: Option<Table>,
    packed_count: usize,
    latest: Vec<Value>,
}

impl<'a> Results<'a> {
    pub fn new(lua: &'a Lua) -> Self {
        Self { lua, packed: None, packed_count: 0, latest: Vec::new() }
    }

    pub fn is_full(&self) -> bool {
        self.packed_count + self.latest.len() >= MAX_RESULTS
    }

    pub fn push(&mut self, value: Value) -> Result<()> {
        if self.latest.len() == FEW_RESULTS {
            self.packed = Some(self.pack()?);
        }
        self.latest.push(value);
        Ok(())
    }

    /// Takes back the result that has just been pushed.
    pub fn pop(&mut self) -> Option<Value> {
        self.latest.pop()
    }

    pub fn replace_first(&mut self, value: Value) -> Result<()> {
        match (&self.packed, self.latest.first_mut()) {
            (Some(table), _) => table.raw_seti(1, value)?,
            (None, Some(first)) => *first = value,
            (None, None) => {}
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<MultiValue> {
        if self.packed.is_none() {
            return Ok(self.latest.into());
        }
        let table = self.pack()?;
        Ok(vec![PACKED, Value::Integer(self.packed_count as i64), Value::Table(table)].into())
    }

    /// Moves the latest results to the table of earlier ones, and gives that table.
    fn pack(&mut self) -> Result<Table> {
        let table = self.packed.take().map_or_else(|| self.lua.create_table(), Ok)?;
        for value in self.latest.drain(..) {
            self.packed_count += 1;
            table.raw_seti(self.packed_count, value)?;
        }
        Ok(table)
    }
}
