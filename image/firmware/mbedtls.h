/* Of the Mbed TLS in edk2's source, only this is built. */
#define MBEDTLS_SHA256_C
#define MBEDTLS_SHA224_C
