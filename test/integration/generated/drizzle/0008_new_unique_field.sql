ALTER TABLE "orders" ADD COLUMN "serial" text;--> statement-breakpoint
ALTER TABLE "orders" ADD CONSTRAINT "orders_serial_unique" UNIQUE("serial");