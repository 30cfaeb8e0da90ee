//! The provider's ops, one file for each kind of object.

pub mod channel;
pub mod context;
pub mod query;

/// Every op that uhca has, by its name in `verbs_context_ops`. libibverbs answers the others with
/// EOPNOTSUPP.
fn ops() -> Vec<(&'static str, usize)> {
    macro_rules! table {
        ($($op:ident => $function:path,)*) => {
            vec![$((stringify!($op), $function as *const () as usize),)*]
        };
    }
    table! {
        free_context => context::free_context,
        query_device_ex => query::query_device_ex,
        query_port => query::query_port,
    }
}

#[cfg(test)]
mod tests {
    use uhca_verbs::ops::LAYOUTS;

    #[test]
    fn every_op_has_a_slot_of_its_own() {
        let ops = super::ops();
        let table = LAYOUTS.last().unwrap().table(&ops);
        assert_eq!(table.iter().filter(|&&address| address != 0).count(), ops.len());
    }
}
