//! Commands on whole databases and on the connection. Flushes are rare, so that data can age.

use super::{Family, Form, exact};

pub const FAMILY: Family = Family { forms: FORMS, holes: &[], data_type: None };

const FORMS: &[Form] = &[
    exact(4, "SELECT <db>"),
    exact(3, "DBSIZE"),
    exact(1, "SWAPDB <db> <db>"),
    exact(1, "((FLUSHDB|FLUSHDB|FLUSHALL) [SYNC|ASYNC]|PING [<value>]|ECHO <value>)"),
    exact(1, "CLIENT (GETNAME|SETNAME (short|<integer>))"),
];
