class ForeignKey < ActiveRecord::Migration[6.1]
  def change
    add_reference :orders, :customer, foreign_key: true
  end
end
