SECTIONS { .text.sidecar : { *(.text.main) } } INSERT BEFORE .text;
