use std::os::fd::AsFd;
use std::time::Instant;

use uhca_pages::counters::CounterPage;
use uhca_pages::directory::EndpointId;
use uhca_pages::shared::{Page, Rights};

use super::service::{Endpoints, Output};
use crate::caller::Caller;
use crate::state::{Persistent, RECONNECT_GRACE};

fn add(endpoints: &mut Endpoints, caller: &Caller, id: u64) -> EndpointId {
    let (_, page) = Page::create("counters", CounterPage::WORDS, Rights::Read).unwrap();
    endpoints.add(caller, EndpointId(id), page.as_fd()).unwrap();
    EndpointId(id)
}

#[test]
fn a_block_is_kept_for_its_endpoint_alone_even_after_the_grace() {
    let now = Instant::now();
    let caller = Caller::admin(1);
    let mut first = Endpoints::new().unwrap();
    let own = add(&mut first, &caller, 1);
    let block = first.allocate_block(caller.id, own).unwrap();
    assert_eq!(first.output(), Some(Output::OwnersChanged));

    let mut next = Endpoints::new().unwrap();
    next.restore(&first.snapshot().unwrap(), now).unwrap();
    assert_eq!(next.directory().owner(block), Some(own));
    next.expire(now + RECONNECT_GRACE);
    assert_eq!(next.directory().owner(block), None);
    let other = add(&mut next, &caller, 2);
    assert!(next.reclaim_block(caller.id, other, block).is_err());
    add(&mut next, &caller, 1);
    next.reclaim_block(caller.id, own, block).unwrap();
    assert_eq!(next.snapshot(), first.snapshot());
}
