//! The driver's own methods, which hand out pages.

use bnxt_re::abi::driver::{NOTIFY_DRIVER, alloc_page, toggle_page};
use bnxt_re::abi::ioctl::Method;

use super::definition::{Definition, IN_32, IN_64, NEEDED, OUT_32, OUT_64};
use crate::kernel::driver::Granted;
use crate::kernel::errno::Result;
use crate::kernel::uverbs::attributes::{Attributes, Use};
use crate::kernel::uverbs::objects::Kind;
use crate::kernel::uverbs::session::Session;
use crate::memory::page_size;

const DESTROY_PAGE: Method = Method { method: alloc_page::METHOD.method + 1, ..alloc_page::METHOD };

pub const METHODS: &[Definition] = &[
    Definition::named(
        alloc_page::METHOD,
        &[
            (alloc_page::HANDLE, Use::Handle, NEEDED),
            (alloc_page::TYPE, IN_64, NEEDED),
            (alloc_page::DPI, OUT_32, NEEDED),
            (alloc_page::MMAP_OFFSET, OUT_64, NEEDED),
            (alloc_page::MMAP_LENGTH, OUT_32, NEEDED),
        ],
        allocate_page,
    ),
    Definition::named(
        DESTROY_PAGE,
        &[(alloc_page::HANDLE, Use::Handle, NEEDED)],
        |session, attributes| {
            session.destroy(attributes.handle(alloc_page::HANDLE), Kind::Page).map(drop)
        },
    ),
    Definition::named(NOTIFY_DRIVER, &[], |session, _| {
        session.call.driver.pacing_alarms += 1;
        Ok(())
    }),
    Definition::named(
        toggle_page::GET,
        &[
            (toggle_page::HANDLE, Use::Handle, NEEDED),
            (toggle_page::TYPE, IN_64, NEEDED),
            (toggle_page::QUEUE_ID, IN_32, NEEDED),
            (toggle_page::MMAP_PAGE, OUT_64, NEEDED),
            (toggle_page::OFFSET_IN_PAGE, OUT_32, NEEDED),
            (toggle_page::MMAP_LENGTH, OUT_32, NEEDED),
        ],
        get_toggle_page,
    ),
    Definition::named(
        toggle_page::RELEASE,
        &[(toggle_page::HANDLE, Use::Handle, NEEDED)],
        |session, attributes| {
            session.destroy(attributes.handle(toggle_page::HANDLE), Kind::TogglePage).map(drop)
        },
    ),
];

fn new_handle(session: &mut Session, kind: Kind, page: &Granted) -> u32 {
    session.file.objects.insert(kind, (page.offset / page_size() as u64) as u32, &[])
}

fn allocate_page(session: &mut Session, attributes: &mut Attributes) -> Result {
    let page = session.call.alloc_page(attributes.value(alloc_page::TYPE)?)?;
    attributes.set_handle(alloc_page::HANDLE, new_handle(session, Kind::Page, &page));
    attributes.reply(alloc_page::DPI, &page.dpi)?;
    attributes.reply(alloc_page::MMAP_OFFSET, &page.offset)?;
    attributes.reply(alloc_page::MMAP_LENGTH, &(page_size() as u32))
}

fn get_toggle_page(session: &mut Session, attributes: &mut Attributes) -> Result {
    let (queue_type, id) =
        (attributes.value(toggle_page::TYPE)?, attributes.value(toggle_page::QUEUE_ID)?);
    let page = session.call.get_toggle_page(queue_type, id)?;
    attributes.set_handle(toggle_page::HANDLE, new_handle(session, Kind::TogglePage, &page));
    attributes.reply(toggle_page::MMAP_PAGE, &page.offset)?;
    attributes.reply(toggle_page::OFFSET_IN_PAGE, &0_u32)?;
    attributes.reply(toggle_page::MMAP_LENGTH, &(page_size() as u32))
}
