# The compiler does not list the files that api/page.c has the assembler copy in.
$(foreach way,release sanitized threads coverage portable lint,build/$(way)/api/page.o): \
    $(wildcard api/page*.html api/page*.css api/page*.js)
